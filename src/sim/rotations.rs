//! Rotations of a sender's logs at awkward moments, one to a test. `sending` has those that come at random.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::cluster::Cluster;
use super::sending::{LOGS, Writer, pair_of_texts, stored, until_all_is_sent, write_lines};
use super::story::night;
use super::{World, simulate};

/// A running collector, and the configuration of a sender for the second node.
async fn collector_and_sender_text(world: &Arc<World>, pattern: &str) -> (Cluster, String) {
    let cluster = Cluster::new(world.clone(), 2);
    let [collector, sender] = pair_of_texts("hdfs.path=hdfs://nn:8020/t/d");
    cluster.start(0, &collector, i64::MAX).await;
    (cluster, sender.replace("/logs/a.log", &format!("/logs/{pattern}")))
}

/// One collector, and a sender that has sent the first lines of a log and is then killed.
async fn killed_sender(world: &Arc<World>, pattern: &str, writer: &mut Writer) -> (Cluster, String) {
    let (cluster, sender) = collector_and_sender_text(world, pattern).await;
    cluster.start(1, &sender, i64::MAX).await;
    writer.append(&mut cluster.nodes[1].logs.lock(), LOGS[0]);
    until_all_is_sent(&cluster, 1).await;
    cluster.nodes[1].kill();
    (cluster, sender)
}

/// Starts the sender while a copied log awaits its truncation. Then the rotation ends, and all lines are stored.
async fn send_across_the_truncation(cluster: &Cluster, sender: &str, writer: &mut Writer) {
    let logs = &cluster.nodes[1].logs;
    cluster.start(1, sender, i64::MAX).await;
    sleep(Duration::from_secs(2)).await;
    writer.truncate(&mut logs.lock());
    writer.append(&mut logs.lock(), LOGS[0]);
    until_all_is_sent(cluster, 1).await;
    cluster.drain_one(0).await;
}

#[test]
fn a_log_that_is_first_seen_between_its_copying_and_its_truncation_is_read_once() {
    for pattern in ["a.log", "a.log.*"] {
        simulate(1, night("23:00:00"), async |world| {
            let mut writer = Writer::new(world.clone(), 0, true);
            let (cluster, sender) = killed_sender(&world, pattern, &mut writer).await;
            let logs = &cluster.nodes[1].logs;
            writer.rotate(&mut logs.lock(), LOGS[0]);
            writer.truncate(&mut logs.lock());
            writer.append(&mut logs.lock(), LOGS[0]);
            writer.rotate(&mut logs.lock(), LOGS[0]);

            send_across_the_truncation(&cluster, &sender, &mut writer).await;
            assert_eq!(stored(&cluster), Vec::from_iter(1..=writer.last_line), "{pattern}");
        });
    }
}

#[test]
fn a_first_start_between_the_copying_and_the_truncation_of_a_log_reads_it_once() {
    for pattern in ["a.log", "a.log.*"] {
        simulate(1, night("23:00:00"), async |world| {
            let mut writer = Writer::new(world.clone(), 0, true);
            let (cluster, sender) = collector_and_sender_text(&world, pattern).await;
            let logs = &cluster.nodes[1].logs;
            writer.append(&mut logs.lock(), LOGS[0]);
            writer.rotate(&mut logs.lock(), LOGS[0]);
            sleep(Duration::from_secs(10)).await;

            send_across_the_truncation(&cluster, &sender, &mut writer).await;
            assert_eq!(stored(&cluster), Vec::from_iter(1..=writer.last_line), "{pattern}");
        });
    }
}

#[test]
fn a_drain_waits_for_a_log_that_looks_like_a_copy_at_first() {
    simulate(1, night("23:00:00"), async |world| {
        let (cluster, sender) = collector_and_sender_text(&world, "a.*log").await;
        write_lines(&cluster, 1, 0..3);
        cluster.start(1, &sender, i64::MAX).await;
        until_all_is_sent(&cluster, 1).await;
        let first_line = format!("{:020}\n", 0).into_bytes();
        cluster.nodes[1].logs.lock().create("/logs/a-errors.log".as_ref(), first_line, world.now_ms());
        sleep(Duration::from_secs(2)).await;

        cluster.drain_one(1).await;
        cluster.drain_one(0).await;
        assert_eq!(stored(&cluster), [0, 0, 1, 2]);
    });
}

#[test]
fn a_renamed_log_is_read_although_its_successor_begins_with_the_same_lines() {
    simulate(1, night("23:00:00"), async |world| {
        let mut writer = Writer::new(world.clone(), 0, false);
        let (cluster, sender) = killed_sender(&world, "a.log", &mut writer).await;
        for _ in 0..2 {
            writer.rotate(&mut cluster.nodes[1].logs.lock(), LOGS[0]);
            write_lines(&cluster, 1, 0..1);
        }

        cluster.start(1, &sender, i64::MAX).await;
        until_all_is_sent(&cluster, 1).await;
        cluster.drain_one(0).await;
        assert_eq!(stored(&cluster), Vec::from_iter([0, 0].into_iter().chain(1..=writer.last_line)));
    });
}
