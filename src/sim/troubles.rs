//! Stories about journals that are left or copied, and about a store that stalls.

use std::path::Path;
use std::time::Duration;

use super::story::{Story, night, tell};
use crate::journal::NEW_ID;

const BY_KEY: &str = "hdfs.path=hdfs://nn/t/%{k}";
const DAILY: &str = "hdfs.path=hdfs://nn/t/%Y%m%d partition.marker=_SUCCESS";

async fn wait(story: &Story, seconds: i64) {
    story.until(story.now() + seconds * 1000).await;
}

/// The second collector starts from an image of the first.
async fn copy_disk(story: &Story) {
    let [first, second] = &story.cluster.nodes[..] else { panic!() };
    story.cluster.drain_one(1).await;
    *second.platter.lock() = first.platter.lock().image();
}

#[test]
fn a_journal_that_a_reload_has_left_is_delivered_after_a_kill() {
    for change in ["a.channels.c.type=memory", "a.channels.c.dataDirs=/other"] {
        tell(night("01:00:00"), 1, &["k"], BY_KEY, async |story| {
            let moved = format!("{}{change}", story.text);
            story.cluster.hdfs.lock().down = true;
            story.send(0, story.now()).await;
            assert!(story.cluster.configure(0, &moved).await);
            story.cluster.nodes[0].kill();
            story.cluster.hdfs.lock().down = false;
            story.cluster.start(0, &moved, i64::MAX).await;
            assert_eq!(story.status(0).channels.len(), 2);
        });
    }
}

#[test]
fn a_new_journal_takes_no_event_until_the_state_directory_has_noted_it() {
    tell(night("01:00:00"), 1, &["k"], BY_KEY, async |story| {
        let cluster = &story.cluster;
        let platter = &story.cluster.nodes[0].platter;
        platter.lock().refuses_renames = true;
        assert!(cluster.configure(0, &format!("{}a.channels.c.dataDirs=/other", story.text)).await);
        assert!(!cluster.send(0, &[(story.now(), "p")]).await);
        assert!(story.status(0).channels[0].full && !story.status(0).journal_faults.is_empty());
        platter.lock().refuses_renames = false;
        cluster.nodes[0].running().unwrap().1.tidy().await;
        story.send(0, story.now()).await;
        cluster.nodes[0].kill();
        story.start(0).await;
    });
}

#[test]
fn a_copy_without_events_takes_an_id_of_its_own_and_holds_the_marker() {
    for at_once in [false, true] {
        tell(night("23:40:00"), 2, &["k"], DAILY, async |story| {
            wait(story, 60).await;
            story.cluster.nodes[0].terminate().await;
            copy_disk(story).await;
            story.start(0).await;
            wait(story, if at_once { 0 } else { 30 }).await;
            story.start(1).await;
            wait(story, 60).await;
            assert_ne!(story.status(0).channels[0].journal, story.status(1).channels[0].journal);
            story.send(1, story.now()).await;
            story.cluster.nodes[1].kill();
            story.until(night("00:30:00")).await;
            assert_eq!(story.marked("/t/20240304"), None);
            story.start(1).await;
            story.until(night("00:40:00")).await;
            assert_eq!(story.marked("/t/20240304"), Some(1));
        });
    }
}

#[test]
fn a_copy_with_events_stops_before_it_touches_the_originals_file() {
    tell(night("23:40:00"), 2, &["k"], DAILY, async |story| {
        story.send(0, story.now()).await;
        wait(story, 60).await;
        copy_disk(story).await;
        story.send(0, story.now()).await;
        wait(story, 60).await;
        let before = story.cluster.hdfs.lock().content_of("/t/20240304");
        story.start(1).await;
        wait(story, 60).await;
        assert!(story.cluster.nodes[1].running().is_none());
        story.cluster.nodes[1]
            .platter
            .lock()
            .put(&Path::new("/home/u/.flume/file-channel/data/millpond").join(NEW_ID), Vec::new());
        story.start(1).await;
        wait(story, 60).await;
        assert_ne!(story.status(0).channels[0].journal, story.status(1).channels[0].journal);
        assert_eq!(story.cluster.hdfs.lock().content_of("/t/20240304"), before);
    });
}

#[test]
fn a_journal_that_was_only_moved_keeps_its_id() {
    tell(night("23:40:00"), 2, &["k"], DAILY, async |story| {
        story.send(0, story.now()).await;
        wait(story, 60).await;
        let id = story.status(0).channels[0].journal.clone();
        story.cluster.nodes[0].kill();
        copy_disk(story).await;
        story.start(1).await;
        story.until(night("00:10:00")).await;
        assert_eq!((&story.status(1).channels[0].journal, story.marked("/t/20240304")), (&id, Some(1)));
    });
}

#[test]
fn other_buckets_flow_while_one_file_stalls_with_the_whole_budget() {
    tell(night("01:00:00"), 1, &["k"], BY_KEY, async |story| {
        story.cluster.hdfs.lock().frozen = Some("/t/q/");
        let stored = || story.status(0).sinks[0].stats.stored.get();
        // Each file may have two units of 256 KiB on top of the budget of 1 MiB.
        for _ in 0..16 {
            assert!(story.cluster.send(0, &[(1, "q"); 10_000]).await);
        }
        story.send(0, story.now()).await;
        wait(story, 5).await;
        let sink = story.status(0).sinks.remove(0);
        assert!(stored() == 1 && sink.view.buffered_bytes < 3 << 20, "{:?}", sink.view);
        story.cluster.hdfs.lock().frozen = None;
        wait(story, 5).await;
        assert_eq!((stored(), story.names("/t/q").len()), (160_001, 2), "the second file is for rollCount");
    });
}

#[test]
fn a_drain_deletes_the_creates_that_have_arrived_and_names_the_others() {
    for (seconds, named) in [(100, 0), (300, 1)] {
        tell(night("01:00:00"), 1, &["k"], BY_KEY, async |story| {
            story.cluster.hdfs.lock().create_delay = Duration::from_secs(seconds);
            story.send(0, story.now()).await;
            wait(story, 1).await;
            story.cluster.hdfs.lock().create_delay = Duration::ZERO;
            wait(story, 100).await;
            let pipeline = story.cluster.nodes[0].running().unwrap().1;
            story.cluster.drain().await;
            wait(story, 300).await;
            let unanswered_creates = pipeline.status().unanswered_creates;
            assert_eq!(unanswered_creates.len(), named);
            story.cluster.hdfs.lock().files.retain(|path, _| !unanswered_creates.iter().any(|url| url.ends_with(path)));
        });
    }
}
