//! Rotations of a sender's logs at awkward moments, one to a test. `sending` has those that come at random.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::cluster::Cluster;
use super::logs::{gzip, lines_of};
use super::sending::{LOGS, Writer, pair_of_texts, problems, stored, until_all_is_sent, write_lines};
use super::story::night;
use super::{World, simulate};
use crate::base::limits::LATELY;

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

/// Waits until the sender has sent all, and lets the collector finish its files.
async fn store_all(cluster: &Cluster) {
    until_all_is_sent(cluster, 1).await;
    cluster.drain_one(0).await;
}

/// Starts the sender while a copied log awaits its truncation. Then the rotation ends, and all lines are stored.
async fn send_across_the_truncation(cluster: &Cluster, sender: &str, writer: &mut Writer) {
    let logs = &cluster.nodes[1].logs;
    cluster.start(1, sender, i64::MAX).await;
    sleep(Duration::from_secs(2)).await;
    writer.truncate(&mut logs.lock());
    writer.append(&mut logs.lock(), LOGS[0]);
    store_all(cluster).await;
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
        cluster.nodes[1].logs.lock().create("/logs/a-errors.log".as_ref(), lines_of([0]), world.now_ms());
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
        store_all(&cluster).await;
        assert_eq!(stored(&cluster), Vec::from_iter([0, 0].into_iter().chain(1..=writer.last_line)));
    });
}

#[test]
fn a_drain_ends_although_some_new_log_always_looks_like_a_copy() {
    simulate(1, night("23:00:00"), async |world| {
        let (cluster, sender) = collector_and_sender_text(&world, "a.*log").await;
        write_lines(&cluster, 1, 0..3);
        cluster.start(1, &sender, i64::MAX).await;
        let create_empty_logs = async {
            for number in 0.. {
                let path = format!("/logs/a-job{number}.log");
                cluster.nodes[1].logs.lock().create(path.as_ref(), Vec::new(), world.now_ms());
                sleep(Duration::from_secs(3)).await;
            }
        };
        let drain = async {
            sleep(Duration::from_secs(20)).await;
            cluster.drain_one(1).await;
        };
        tokio::select! {
            biased;
            () = create_empty_logs => unreachable!(),
            () = drain => {}
        }
        cluster.drain_one(0).await;
        assert_eq!(stored(&cluster), [0, 1, 2]);
    });
}

/// Gives the log a new time of change, as a line does that the truncation then takes away.
fn touch_log(cluster: &Cluster) {
    cluster.nodes[1].logs.lock().names[Path::new(LOGS[0])].lock().modified_ms = cluster.world.now_ms();
}

#[test]
fn a_copy_from_before_the_first_start_has_the_lines_that_the_truncation_takes() {
    // The copy of a busy log is known by its age, and that of an idle one by being younger than the log's last line.
    for (is_busy, age_in_seconds) in [(true, 4), (false, 600)] {
        simulate(1, night("23:00:00"), async |world| {
            let mut writer = Writer::new(world.clone(), 0, true);
            let cluster = Cluster::new(world.clone(), 2);
            let [collector, sender] = pair_of_texts("hdfs.path=hdfs://nn:8020/t/d");
            let logs = &cluster.nodes[1].logs;
            let long_lines = (0..2000).flat_map(|number| format!("{number:01000}\n").into_bytes());
            logs.lock().create(LOGS[0].as_ref(), long_lines.collect(), world.now_ms());
            writer.rotate(&mut logs.lock(), LOGS[0]);
            sleep(Duration::from_secs(age_in_seconds)).await;
            if is_busy {
                touch_log(&cluster);
            }

            // The small channel lets the sender read only a part of the log while the collector is down.
            let sender = sender + "a.channels.c.capacity=10\na.channels.c.transactionCapacity=10\n";
            cluster.start(1, &sender, i64::MAX).await;
            sleep(Duration::from_secs(2)).await;
            writer.truncate(&mut logs.lock());
            cluster.start(0, &collector, i64::MAX).await;
            store_all(&cluster).await;
            assert!(stored(&cluster) == Vec::from_iter(0..2000), "{is_busy}");
        });
    }
}

#[test]
fn a_rotation_from_before_the_first_start_is_no_copy_of_a_log_with_its_heading() {
    simulate(1, night("23:00:00"), async |world| {
        let mut writer = Writer::new(world.clone(), 0, false);
        let (cluster, sender) = collector_and_sender_text(&world, "a.log").await;
        let logs = &cluster.nodes[1].logs;
        write_lines(&cluster, 1, 0..5);
        writer.rotate(&mut logs.lock(), LOGS[0]);
        sleep(Duration::from_secs(60)).await;
        write_lines(&cluster, 1, 0..1);
        cluster.start(1, &sender, i64::MAX).await;
        until_all_is_sent(&cluster, 1).await;

        logs.lock().names[Path::new(LOGS[0])].lock().bytes.clear();
        store_all(&cluster).await;
        assert_eq!(stored(&cluster), [0]);
    });
}

#[test]
fn a_copy_that_the_first_start_has_seen_is_still_known_after_a_kill() {
    simulate(1, night("23:00:00"), async |world| {
        let mut writer = Writer::new(world.clone(), 0, true);
        let (cluster, sender) = collector_and_sender_text(&world, "a.log.*").await;
        let logs = &cluster.nodes[1].logs;
        write_lines(&cluster, 1, 0..3);
        writer.rotate(&mut logs.lock(), LOGS[0]);
        sleep(Duration::from_secs(60)).await;
        touch_log(&cluster);
        cluster.start(1, &sender, i64::MAX).await;
        sleep(Duration::from_secs(2)).await;
        cluster.nodes[1].kill();

        writer.truncate(&mut logs.lock());
        cluster.start(1, &sender, i64::MAX).await;
        store_all(&cluster).await;
        assert_eq!(stored(&cluster), [0, 1, 2]);
    });
}

#[test]
fn a_log_that_looks_like_a_copy_at_the_first_start_is_read_after_its_rotation() {
    simulate(1, night("23:00:00"), async |world| {
        let (cluster, sender) = collector_and_sender_text(&world, "a.*log").await;
        let logs = &cluster.nodes[1].logs;
        write_lines(&cluster, 1, 0..3);
        let errors = logs.lock().create("/logs/a-errors.log".as_ref(), Vec::new(), world.now_ms());
        sleep(Duration::from_secs(60)).await;
        cluster.start(1, &sender, i64::MAX).await;
        sleep(Duration::from_secs(2)).await;
        cluster.nodes[1].kill();

        errors.lock().bytes.extend(lines_of([3]));
        errors.lock().modified_ms = world.now_ms();
        logs.lock().rename("/logs/a-errors.log".as_ref(), "/logs/a-errors.log.1".as_ref());
        cluster.start(1, &sender, i64::MAX).await;
        store_all(&cluster).await;
        assert_eq!(stored(&cluster), [0, 1, 2, 3]);
    });
}

#[test]
fn a_log_that_looks_like_a_copy_is_read_after_it_is_moved_below_and_not_created_again() {
    for is_compressed in [false, true] {
        simulate(1, night("23:00:00"), async |world| {
            let (cluster, sender) = collector_and_sender_text(&world, "a.*log").await;
            let logs = &cluster.nodes[1].logs;
            write_lines(&cluster, 1, 0..3);
            let written_ms = world.now_ms();
            logs.lock().create("/logs/a-errors.log".as_ref(), lines_of([0]), written_ms);
            sleep(Duration::from_secs(60)).await;
            cluster.start(1, &sender, i64::MAX).await;
            sleep(Duration::from_millis(3500)).await;

            logs.lock().rename("/logs/a-errors.log".as_ref(), "/logs/old/a-errors.log.1".as_ref());
            if is_compressed {
                let archive =
                    gzip(&logs.lock().names.remove(Path::new("/logs/old/a-errors.log.1")).unwrap().lock().bytes);
                let archive = logs.lock().create("/logs/old/a-errors.log.1.gz".as_ref(), archive, world.now_ms());
                archive.lock().modified_ms = written_ms;
            }
            store_all(&cluster).await;
            assert_eq!(stored(&cluster), [0, 0, 1, 2], "{is_compressed}");
        });
    }
}

#[test]
fn a_copy_below_is_read_although_the_log_has_its_heading_again_and_grows() {
    simulate(1, night("23:00:00"), async |world| {
        let (cluster, sender) = collector_and_sender_text(&world, "a.log").await;
        let logs = &cluster.nodes[1].logs;
        write_lines(&cluster, 1, 0..1);
        cluster.start(1, &sender, i64::MAX).await;
        until_all_is_sent(&cluster, 1).await;

        // Between two looks, the log gets two lines, is copied and truncated, and gets its heading and another line.
        logs.lock().create("/logs/old/a.log.1".as_ref(), lines_of([0, 1, 2]), world.now_ms());
        write_lines(&cluster, 1, 3..4);
        store_all(&cluster).await;
        assert_eq!(stored(&cluster), [0, 0, 1, 2, 3]);
    });
}

#[test]
fn a_copy_is_not_read_although_a_slow_disk_delays_the_truncation() {
    simulate(1, night("23:00:00"), async |world| {
        let mut writer = Writer::new(world.clone(), 0, true);
        let (cluster, sender) = killed_sender(&world, "a.log.*", &mut writer).await;
        let logs = &cluster.nodes[1].logs;
        cluster.start(1, &sender, i64::MAX).await;
        writer.rotate(&mut logs.lock(), LOGS[0]);
        sleep(Duration::from_secs(40)).await;
        let status = cluster.nodes[1].running().unwrap().1.status();
        assert!(status.sources[0].reading.as_ref().unwrap().unread_bytes > 0);

        writer.truncate(&mut logs.lock());
        store_all(&cluster).await;
        assert_eq!(stored(&cluster), Vec::from_iter(1..=writer.last_line));
    });
}

#[test]
fn a_log_with_two_names_may_be_truncated() {
    simulate(1, night("23:00:00"), async |world| {
        let (cluster, sender) = collector_and_sender_text(&world, "a.*log").await;
        let logs = &cluster.nodes[1].logs;
        let log = logs.lock().create("/logs/a-20240305.log".as_ref(), lines_of([0, 1]), world.now_ms());
        cluster.start(1, &sender, i64::MAX).await;
        until_all_is_sent(&cluster, 1).await;
        logs.lock().names.insert(LOGS[0].into(), log.clone());
        until_all_is_sent(&cluster, 1).await;

        log.lock().bytes = lines_of([2]);
        store_all(&cluster).await;
        assert_eq!(stored(&cluster), [0, 1, 2]);
    });
}

/// Log4j may name its archives so, and so may another program its log.
#[test]
fn all_archives_with_a_plain_number_are_read_once_one_of_them_is_known_as_the_logs() {
    simulate(1, night("23:00:00"), async |world| {
        let mut writer = Writer::new(world.clone(), 0, false);
        let (cluster, sender) = killed_sender(&world, "a.log", &mut writer).await;
        let logs = &cluster.nodes[1].logs;
        for number in 1..=3 {
            sleep(Duration::from_secs(10)).await;
            let log = logs.lock().names.remove(Path::new(LOGS[0])).unwrap();
            let archive = format!("/logs/a-{number}.log.gz");
            logs.lock().create(archive.as_ref(), gzip(&log.lock().bytes), world.now_ms());
            writer.append(&mut logs.lock(), LOGS[0]);
        }
        logs.lock().create("/logs/a-errors.log.gz".as_ref(), gzip(b"999999\n"), world.now_ms());

        cluster.start(1, &sender, i64::MAX).await;
        store_all(&cluster).await;
        assert_eq!(stored(&cluster), Vec::from_iter(1..=writer.last_line));
    });
}

#[test]
fn the_rotations_of_a_namesake_in_a_directory_below_are_not_read() {
    simulate(1, night("23:00:00"), async |world| {
        let mut writer = Writer::new(world.clone(), 0, false);
        let (cluster, sender) = killed_sender(&world, "a.log", &mut writer).await;
        let logs = &cluster.nodes[1].logs;
        let foreign = b"999999\n";
        for (name, bytes) in [("a.log", foreign.to_vec()), ("a.log.1", foreign.to_vec()), ("a.log.2.gz", gzip(foreign))]
        {
            logs.lock().create(&Path::new("/logs/other").join(name), bytes, world.now_ms());
        }

        cluster.start(1, &sender, i64::MAX).await;
        store_all(&cluster).await;
        assert_eq!(stored(&cluster), Vec::from_iter(1..=writer.last_line));
    });
}

#[test]
fn an_archive_in_the_directory_of_one_group_and_below_that_of_another_is_read_once() {
    simulate(1, night("23:00:00"), async |world| {
        let (cluster, sender) = collector_and_sender_text(&world, "a.log").await;
        let sender = sender + "a.sources.t.filegroups=f g\na.sources.t.filegroups.g=/logs/daily/a-.*log\n";
        let logs = &cluster.nodes[1].logs;
        write_lines(&cluster, 1, 0..1);
        cluster.start(1, &sender, i64::MAX).await;
        until_all_is_sent(&cluster, 1).await;
        cluster.nodes[1].kill();
        logs.lock().create("/logs/daily/a-20240305.log.gz".as_ref(), gzip(b"1\n"), world.now_ms());

        cluster.start(1, &sender, i64::MAX).await;
        store_all(&cluster).await;
        assert_eq!(stored(&cluster), [0, 1]);
    });
}

#[test]
fn an_archive_that_is_renumbered_between_any_two_calls_is_read_once() {
    for renumbered_at_call in 0..40 {
        simulate(1, night("23:00:00"), async |world| {
            let mut writer = Writer::new(world.clone(), 0, false);
            let (cluster, sender) = killed_sender(&world, "a.log", &mut writer).await;
            let logs = &cluster.nodes[1].logs;
            writer.append(&mut logs.lock(), LOGS[0]);
            let log = logs.lock().names.remove(Path::new(LOGS[0])).unwrap();
            logs.lock().create("/logs/a.log.1.gz".as_ref(), gzip(&log.lock().bytes), world.now_ms());
            writer.append(&mut logs.lock(), LOGS[0]);
            cluster.start(1, &sender, i64::MAX).await;
            until_all_is_sent(&cluster, 1).await;
            cluster.nodes[1].kill();

            let mut calls = 0..;
            logs.lock().meddle = Some(Box::new(move |logs| {
                if calls.next() == Some(renumbered_at_call) {
                    logs.rename("/logs/a.log.1.gz".as_ref(), "/logs/a.log.2.gz".as_ref());
                }
            }));
            cluster.start(1, &sender, i64::MAX).await;
            store_all(&cluster).await;
            assert!(stored(&cluster) == Vec::from_iter(1..=writer.last_line), "at call {renumbered_at_call}");
        });
    }
}

#[test]
fn a_directory_is_not_listed_for_each_of_its_truncated_logs() {
    const FILES: usize = 200;
    simulate(1, night("23:00:00"), async |world| {
        let (cluster, sender) = collector_and_sender_text(&world, ".*log").await;
        let logs = &cluster.nodes[1].logs;
        let create = |name: String, bytes| logs.lock().create(name.as_ref(), bytes, world.now_ms());
        let files =
            Vec::from_iter((0..FILES).map(|number| create(format!("/logs/app{number}.log"), lines_of([number]))));
        cluster.start(1, &sender, i64::MAX).await;
        until_all_is_sent(&cluster, 1).await;

        logs.lock().listings = 0;
        for (number, file) in files.iter().enumerate() {
            let read = std::mem::take(&mut file.lock().bytes);
            create(format!("/logs/app{number}.log.1"), [read, lines_of([FILES + number])].concat());
        }
        until_all_is_sent(&cluster, 1).await;
        let listings = logs.lock().listings;
        assert!(listings < FILES / 2, "{listings}");
        cluster.drain_one(0).await;
        assert_eq!(stored(&cluster), Vec::from_iter(0..2 * FILES));
    });
}

/// Puts an archive of these lines at `path`, with this time of change.
fn create_archive(cluster: &Cluster, path: &str, lines: Range<usize>, modified_ms: i64) {
    let archive = cluster.nodes[1].logs.lock().create(path.as_ref(), gzip(&lines_of(lines)), cluster.world.now_ms());
    archive.lock().modified_ms = modified_ms;
}

fn replace_log(cluster: &Cluster, lines: Range<usize>) {
    cluster.nodes[1].logs.lock().create(LOGS[0].as_ref(), lines_of(lines), cluster.world.now_ms());
}

fn truncate_log(cluster: &Cluster, kept_lines: usize) {
    cluster.nodes[1].logs.lock().names[Path::new(LOGS[0])].lock().bytes.truncate(lines_of(0..kept_lines).len());
    touch_log(cluster);
}

/// `logrotate` gives an archive the time that it saw before it ran `prerotate` and copied the log.
#[test]
fn an_archive_may_have_an_earlier_time_than_lines_that_were_read_of_it() {
    for read_lines in [3, 100] {
        simulate(1, night("23:00:00"), async |world| {
            let (cluster, sender) = collector_and_sender_text(&world, "a.log").await;
            cluster.start(1, &sender, i64::MAX).await;
            sleep(Duration::from_secs(5)).await;
            write_lines(&cluster, 1, 0..2);
            touch_log(&cluster);
            let seen_by_logrotate_ms = world.now_ms();
            sleep(Duration::from_secs(5)).await;
            write_lines(&cluster, 1, 2..read_lines);
            touch_log(&cluster);
            until_all_is_sent(&cluster, 1).await;
            cluster.nodes[1].kill();

            truncate_log(&cluster, 0);
            create_archive(&cluster, "/logs/a.log.1.gz", 0..read_lines + 2, seen_by_logrotate_ms);
            cluster.start(1, &sender, i64::MAX).await;
            store_all(&cluster).await;
            assert_eq!(stored(&cluster), Vec::from_iter(0..read_lines + 2));
            assert_eq!(problems(&cluster), [""; 0]);
        });
    }
}

#[test]
fn a_log_that_stays_empty_for_long_does_not_take_the_archive_of_the_log_before_it() {
    simulate(1, night("23:00:00"), async |world| {
        let (cluster, sender) = collector_and_sender_text(&world, "a.log").await;
        write_lines(&cluster, 1, 0..100);
        cluster.start(1, &sender, i64::MAX).await;
        until_all_is_sent(&cluster, 1).await;
        replace_log(&cluster, 0..0);
        sleep(Duration::from_millis(5)).await;
        create_archive(&cluster, "/logs/a.log.1.gz", 0..100, world.now_ms());
        sleep(2 * LATELY).await;
        cluster.nodes[1].kill();

        cluster.nodes[1].logs.lock().rename("/logs/a.log.1.gz".as_ref(), "/logs/a.log.2.gz".as_ref());
        create_archive(&cluster, "/logs/a.log.1.gz", 100..102, world.now_ms());
        replace_log(&cluster, 0..0);
        cluster.start(1, &sender, i64::MAX).await;
        store_all(&cluster).await;
        assert_eq!(stored(&cluster), Vec::from_iter(0..102));
    });
}

#[test]
fn each_archive_of_a_job_that_writes_the_same_log_again_is_read() {
    simulate(1, night("23:00:00"), async |world| {
        let (cluster, sender) = collector_and_sender_text(&world, "a.log").await;
        write_lines(&cluster, 1, 0..100);
        cluster.start(1, &sender, i64::MAX).await;
        until_all_is_sent(&cluster, 1).await;
        cluster.nodes[1].kill();

        for path in ["/logs/a.log.2.gz", "/logs/a.log.1.gz"] {
            sleep(Duration::from_secs(60)).await;
            create_archive(&cluster, path, 0..100, world.now_ms());
            replace_log(&cluster, 0..0);
        }
        cluster.start(1, &sender, i64::MAX).await;
        store_all(&cluster).await;
        assert_eq!(stored(&cluster), Vec::from_iter((0..100).flat_map(|number| [number, number])));
    });
}

/// The option `renamecopy` of `logrotate`.
#[test]
fn a_log_that_is_renamed_copied_and_deleted_is_read_once() {
    for (lines, descriptors) in [(3, 0), (3, 100), (100, 0), (100, 100)] {
        for pause in [Duration::ZERO, Duration::from_secs(3)] {
            simulate(1, night("23:00:00"), async |world| {
                let (cluster, sender) = collector_and_sender_text(&world, "a.log").await;
                cluster.sizes.lock().connections = descriptors;
                let logs = &cluster.nodes[1].logs;
                write_lines(&cluster, 1, 0..lines);
                cluster.start(1, &sender, i64::MAX).await;
                until_all_is_sent(&cluster, 1).await;

                logs.lock().rename(LOGS[0].as_ref(), "/logs/a.log.tmp".as_ref());
                replace_log(&cluster, 0..0);
                logs.lock().create("/logs/a.log.1".as_ref(), lines_of(0..lines), world.now_ms());
                sleep(pause).await;
                logs.lock().names.remove(Path::new("/logs/a.log.tmp"));
                store_all(&cluster).await;
                assert_eq!(stored(&cluster), Vec::from_iter(0..lines), "{descriptors}, {pause:?}");
            });
        }
    }
}

#[test]
fn a_backup_of_a_log_is_not_read_although_the_log_is_compressed_at_once() {
    for descriptors in [0, 100] {
        for backup in ["/logs/a.log-20240305", "/logs/backup/a.log-20240305"] {
            simulate(1, night("23:00:00"), async |world| {
                let (cluster, sender) = collector_and_sender_text(&world, "a.log").await;
                cluster.sizes.lock().connections = descriptors;
                write_lines(&cluster, 1, 0..100);
                let written_ms = world.now_ms();
                cluster.start(1, &sender, i64::MAX).await;
                until_all_is_sent(&cluster, 1).await;

                cluster.nodes[1].logs.lock().create(backup.as_ref(), lines_of(0..100), world.now_ms());
                create_archive(&cluster, "/logs/a.log.1.gz", 0..100, written_ms);
                replace_log(&cluster, 100..105);
                store_all(&cluster).await;
                assert_eq!(stored(&cluster), Vec::from_iter(0..105), "{descriptors}, {backup}");
            });
        }
    }
}

#[test]
fn an_archive_that_is_not_gzip_is_reported_if_its_log_was_empty_at_the_stop() {
    const EMPTY_XZ_LEN: usize = 32;
    for archive_len in [EMPTY_XZ_LEN, 500] {
        simulate(1, night("23:00:00"), async |world| {
            let (cluster, sender) = collector_and_sender_text(&world, "a.log").await;
            let logs = &cluster.nodes[1].logs;
            logs.lock().create("/logs/a.log.2.xz".as_ref(), vec![1; 500], world.now_ms());
            replace_log(&cluster, 0..0);
            cluster.start(1, &sender, i64::MAX).await;
            until_all_is_sent(&cluster, 1).await;
            cluster.nodes[1].kill();

            logs.lock().create("/logs/a.log.1.xz".as_ref(), vec![1; archive_len], world.now_ms());
            touch_log(&cluster);
            cluster.start(1, &sender, i64::MAX).await;
            until_all_is_sent(&cluster, 1).await;
            let problems = problems(&cluster);
            assert_eq!(problems.len(), usize::from(archive_len > EMPTY_XZ_LEN), "{problems:?}");
            assert!(problems.iter().all(|text| text.contains("/logs/a.log.1.xz")), "{problems:?}");
        });
    }
}

/// A sender without a collector and without descriptors to spare. It has taken so many lines of its log, and another log has
/// then filled its channel.
async fn sender_with_a_full_channel(world: &Arc<World>, taken_lines: usize) -> Cluster {
    let cluster = Cluster::new(world.clone(), 2);
    cluster.sizes.lock().connections = 0;
    let [_, sender] = pair_of_texts("hdfs.path=hdfs://nn:8020/t/d");
    let sender = sender.replace("/logs/a.log", "/logs/[ab].log");
    let sender = sender + "a.channels.c.capacity=100\na.channels.c.transactionCapacity=100\n";
    write_lines(&cluster, 1, 0..taken_lines);
    cluster.start(1, &sender, i64::MAX).await;
    sleep(Duration::from_secs(5)).await;
    let other_log = cluster.nodes[1].logs.lock().create(LOGS[1].as_ref(), Vec::new(), world.now_ms());
    for _ in 0..110 {
        other_log.lock().bytes.extend(lines_of([1000]));
        sleep(Duration::from_secs(2)).await;
    }
    cluster
}

#[test]
fn a_truncation_that_keeps_all_that_was_taken_is_reported_unless_there_is_a_copy() {
    for heading_lines in [0, 1] {
        for has_copy in [false, true] {
            simulate(1, night("23:00:00"), async |world| {
                let cluster = sender_with_a_full_channel(&world, heading_lines).await;
                write_lines(&cluster, 1, heading_lines..50);
                touch_log(&cluster);
                sleep(Duration::from_secs(5)).await;
                if has_copy {
                    cluster.nodes[1].logs.lock().create("/logs/a.log.1".as_ref(), lines_of(0..50), world.now_ms());
                }
                truncate_log(&cluster, heading_lines);
                sleep(Duration::from_secs(70)).await;

                let problems = problems(&cluster);
                assert_eq!(problems.len(), usize::from(!has_copy), "{heading_lines}: {problems:?}");
                assert!(problems.iter().all(|text| text.starts_with("/logs/a.log was truncated")), "{problems:?}");
            });
        }
    }
}

#[test]
fn an_archive_that_is_deleted_before_it_is_read_is_reported() {
    simulate(1, night("23:00:00"), async |world| {
        let cluster = sender_with_a_full_channel(&world, 1).await;
        create_archive(&cluster, "/logs/a.log.2.gz", 0..50, world.now_ms());
        sleep(Duration::from_millis(5)).await;
        create_archive(&cluster, "/logs/a.log.1.gz", 50..100, world.now_ms());
        replace_log(&cluster, 0..0);
        sleep(Duration::from_secs(70)).await;
        assert_eq!(problems(&cluster), [""; 0]);

        cluster.nodes[1].logs.lock().names.remove(Path::new("/logs/a.log.1.gz"));
        sleep(Duration::from_secs(70)).await;
        let problems = problems(&cluster);
        assert!(matches!(&problems[..], [text] if text.starts_with("/logs/a.log.1.gz was deleted")), "{problems:?}");
    });
}
