//! Stories of merges: with a kill or a freeze at each of their steps, with bad files, and with a store that fails.

use std::time::Duration;

use tokio::time::sleep;

use super::cluster::{is_left_of_a_merge, numbers};
use super::manifests;
use super::objects::BUCKET;
use super::store::File;
use super::story::{Story, night, tell};
use crate::app::monitor::faults;
use crate::base::limits::MERGE_FAILS_FOR;

const DIRECTORY: &str = "/t/p/202403050700";
const HDFS: &str = "hdfs://nn";

fn settings(store: &str, more: &str) -> String {
    format!(
        "hdfs.path={store}/t/%{{k}}/%Y%m%d%H%M hdfs.rollCount=2 hdfs.callTimeout=5000 partition.delay=1 partition.quiet=1 \
         partition.marker=_SUCCESS partition.manifest=_manifest.json partition.senderHeader=host partition.maxDelay=1 \
         partition.command=hook partition.merge=true {more}"
    )
}

/// Each collector gets three files in one directory, whose period then ends.
fn with_small_files(nodes: usize, settings: &str, story: impl AsyncFnOnce(&Story)) {
    tell(night("07:00:55"), nodes, &["k"], settings, async |told| {
        for index in 0..6 * nodes {
            told.send(index % nodes, night("07:00:55")).await;
        }
        story(told).await;
    });
}

impl Story {
    async fn until_a_merge_begins(&self) {
        while !self.cluster.hdfs.lock().files.keys().any(|path| is_left_of_a_merge(path)) {
            assert!(self.marked(DIRECTORY).is_none(), "the directory is marked without a merge");
            sleep(Duration::from_millis(1)).await;
        }
    }

    async fn until_marked(&self) {
        self.cluster.world.until("the marker", || self.cluster.hdfs.lock().marked.contains_key(DIRECTORY)).await;
    }

    /// The collector to which the directory falls.
    fn merger(&self) -> usize {
        let mut nodes: Vec<_> = (0..self.cluster.nodes.len()).collect();
        nodes.sort_by_key(|node| self.status(*node).partitions[0].collector.journal.clone());
        nodes[crc32fast::hash(DIRECTORY.as_bytes()) as usize % nodes.len()]
    }

    pub(super) fn fault_kinds(&self, node: usize) -> Vec<String> {
        faults::all(&self.status(node), None, false).into_iter().map(|fault| fault.kind).collect()
    }

    /// The directory had one file with all events at its marker, has it still, and its manifest says so.
    async fn assert_one_file(&self) {
        self.until_marked().await;
        sleep(Duration::from_secs(15)).await;
        let hdfs = self.cluster.hdfs.lock();
        let at_marker = &hdfs.marked[DIRECTORY].1;
        assert_eq!(at_marker.len(), 1, "{:?}", at_marker.keys());
        assert_eq!(hdfs.content_of(DIRECTORY), *at_marker);
        assert_eq!(hdfs.files.keys().find(|path| is_left_of_a_merge(path)), None);
        drop(hdfs);
        manifests::assert_final(&self.cluster);
    }
}

#[test]
fn every_file_type_becomes_one_file_in_order_before_its_marker() {
    let formats = [
        "hdfs.fileType=SequenceFile",
        "hdfs.fileType=SequenceFile hdfs.codeC=snappy",
        "serializer=avro_event",
        "hdfs.fileType=CompressedStream hdfs.codeC=gzip",
        "hdfs.fileType=CompressedStream hdfs.codeC=lzop",
        "hdfs.fileType=Parquet parquet.input=delimited parquet.schema=n\\u0020string",
    ];
    for (format, store) in formats.into_iter().flat_map(|format| [(format, HDFS), (format, BUCKET)]) {
        with_small_files(1, &settings(store, format), async |story| {
            story.assert_one_file().await;
            let (path, bytes) = story.cluster.hdfs.lock().content_of(DIRECTORY).pop_first().unwrap();
            assert_eq!(numbers(&path, &bytes), [0, 1, 2, 3, 4, 5], "{format}");
        });
    }
}

#[test]
fn a_kill_at_any_step_of_a_merge_leaves_one_file() {
    for (store, steps) in
        [HDFS, BUCKET].into_iter().flat_map(|store| (0..130).step_by(3).map(move |steps| (store, steps)))
    {
        println!("{store}, after {steps} steps");
        with_small_files(2, &settings(store, ""), async |story| {
            story.until_a_merge_begins().await;
            let merger = story.merger();
            story.cluster.nodes[merger].running().unwrap().0.die_after(steps);
            // In some runs it is back at once, and in the others the second collector takes over.
            sleep(Duration::from_secs(if steps % 2 == 0 { 2 } else { 15 })).await;
            story.start(merger).await;
            story.assert_one_file().await;
        });
    }
}

#[test]
fn a_frozen_collector_that_wakes_in_the_middle_of_its_successors_merge_does_no_harm() {
    let mut woke_in_a_merge = 0;
    for (store, steps) in
        [HDFS, BUCKET].into_iter().flat_map(|store| (0..110).step_by(2).map(move |steps| (store, steps)))
    {
        println!("{store}, after {steps} steps");
        with_small_files(2, &settings(store, ""), async |story| {
            story.until_a_merge_begins().await;
            let sites = || {
                let hdfs = story.cluster.hdfs.lock();
                Vec::from_iter(hdfs.files.keys().filter(|path| path.ends_with(".begun")).cloned())
            };
            let first = sites();
            let (frozen, _) = story.cluster.nodes[story.merger()].running().unwrap();
            frozen.freeze_after(steps, Duration::from_secs(30));
            let deadline_ms = story.now() + 14_000;
            while story.now() < deadline_ms && sites().iter().all(|site| first.contains(site)) {
                sleep(Duration::from_millis(5)).await;
            }
            story.cluster.world.pause(250).await;
            woke_in_a_merge += usize::from(!sites().is_empty());
            frozen.wake();
            story.assert_one_file().await;
        });
    }
    println!("{woke_in_a_merge} runs have woken it in a merge");
    assert!(woke_in_a_merge > 20, "only {woke_in_a_merge} runs have woken it in a merge");
}

#[test]
fn a_late_file_that_gets_the_name_of_a_merged_one_outlives_a_frozen_collector() {
    for steps in (30..90).step_by(2) {
        with_small_files(2, &settings(HDFS, ""), async |story| {
            story.until_a_merge_begins().await;
            let path = format!("{DIRECTORY}/{}", story.names(DIRECTORY)[0]);
            let (frozen, _) = story.cluster.nodes[story.merger()].running().unwrap();
            frozen.freeze_after(steps, Duration::from_secs(60));
            story.until_marked().await;
            story.cluster.hdfs.lock().files.insert(path.clone(), File::whole(b"late\n".to_vec(), &story.cluster.world));
            frozen.wake();
            sleep(Duration::from_secs(5)).await;
            assert!(story.cluster.hdfs.lock().files.remove(&path).is_some(), "it is lost after {steps} steps");
        });
    }
}

#[test]
fn a_file_that_cannot_be_read_is_left_alone_and_named() {
    // The fake store reads the files of each manifest, so this story has none.
    let gzip = settings(HDFS, "hdfs.fileType=CompressedStream hdfs.codeC=gzip")
        .replace("partition.manifest=_manifest.json", "");
    with_small_files(1, &gzip, async |story| {
        story.until(night("07:00:59")).await;
        let path = format!("{DIRECTORY}/{}", story.names(DIRECTORY)[1]);
        let flip = || story.cluster.hdfs.lock().files.get_mut(&path).unwrap().bytes[15] ^= 1;
        flip();
        story.until_marked().await;
        flip();
        let content = story.cluster.hdfs.lock().content_of(DIRECTORY);
        assert_eq!(
            Vec::from_iter(content.iter().map(|(path, bytes)| numbers(path, bytes))),
            [vec![0, 1, 4, 5], vec![2, 3]]
        );
        assert_eq!(story.fault_kinds(0), ["FILE NOT MERGED"]);
        assert!(story.status(0).partitions[0].merges.as_ref().unwrap().last_left_alone.get().unwrap().contains(&path));
    });
}

#[test]
fn a_merge_that_keeps_failing_shows_and_is_abandoned() {
    with_small_files(1, &settings(HDFS, ""), async |story| {
        story.cluster.hdfs.lock().forbidden = Some("/new");
        story.until(night("07:05:00")).await;
        assert_eq!((story.fault_kinds(0), story.marked(DIRECTORY)), (vec!["MERGE FAILS".to_owned()], None));
        sleep(MERGE_FAILS_FOR - Duration::from_secs(200)).await;
        assert_eq!((story.fault_kinds(0), story.marked(DIRECTORY)), (vec!["MERGE ABANDONED".to_owned()], Some(6)));
        assert_eq!(story.names(DIRECTORY).len(), 3);
    });
}

#[test]
fn a_directory_that_someone_marks_while_it_waits_for_its_merge_gets_its_command() {
    // At some of these moments, the merger has closed the period and has not looked at the directory yet.
    for delay_ms in (0..4000).step_by(100) {
        with_small_files(2, &settings(HDFS, ""), async |story| {
            // After a restart, the merger is not the collector that acts for all.
            story.until(night("07:00:58")).await;
            let merger = story.merger();
            story.cluster.nodes[merger].kill();
            story.start(merger).await;

            story.until(night("07:01:01") + delay_ms).await;
            story.cluster.nodes[merger].running().unwrap().0.freeze_after(0, Duration::from_secs(4));
            sleep(Duration::from_secs(3)).await;
            let world = &story.cluster.world;
            let marker = File::whole(Vec::new(), world);
            story.cluster.hdfs.lock().files.entry(format!("{DIRECTORY}/_SUCCESS")).or_insert(marker);
            story.until(night("07:02:00")).await;
            assert!(!world.commands.lock().is_empty(), "no command has run, with a freeze after {delay_ms} ms");
        });
    }
}

#[test]
fn nothing_is_merged_in_an_unfit_store_or_beside_a_collector_that_does_not_merge() {
    with_small_files(1, &settings(HDFS, ""), async |story| {
        story.cluster.hdfs.lock().spreads = true;
        story.until_marked().await;
        assert_eq!((story.fault_kinds(0), story.names(DIRECTORY).len()), (vec!["NO MERGING".to_owned()], 3));
    });
    with_small_files(2, &settings(HDFS, ""), async |story| {
        assert!(story.cluster.configure(1, &story.text.replace("merge=true", "merge=false")).await);
        story.until_marked().await;
        assert_eq!((story.fault_kinds(0), story.names(DIRECTORY).len()), (vec!["COLLECTORS DIFFER".to_owned()], 6));
    });
}

#[test]
fn the_directories_are_shared_and_large_files_stay() {
    tell(night("07:00:55"), 2, &["k"], &settings(HDFS, "partition.mergeSize=1k hdfs.rollCount=10"), async |story| {
        let time = night("07:00:55");
        for key in ["a", "b", "c", "d", "e", "f"] {
            assert!(story.cluster.send(0, &[(time, key); 100]).await);
        }
        assert!(story.cluster.configure(1, &story.text.replace("rollCount=10\n", "rollCount=30\n")).await);
        assert!(story.cluster.send(1, &[(time, "a"); 30]).await);
        story.until(night("07:01:30")).await;
        let lengths = Vec::from_iter(story.cluster.hdfs.lock().content_of("/t/a/202403050700").values().map(Vec::len));
        assert_eq!(lengths, [630, 1050, 1050]);
        let merged = [0, 1].map(|node| story.status(node).partitions[0].merges.as_ref().unwrap().directories.get());
        assert!(merged[0] > 0 && merged[1] > 0 && merged[0] + merged[1] == 6, "{merged:?}");
    });
}

#[test]
fn an_erasure_coded_merge_survives_a_power_loss_of_the_store() {
    for seconds in (0..100).step_by(9) {
        with_small_files(1, &settings(HDFS, ""), async |story| {
            story.until_a_merge_begins().await;
            story.cluster.hdfs.lock().erasure_coded = true;
            sleep(Duration::from_secs(seconds)).await;
            story.cluster.hdfs.lock().lose_power(&story.cluster.world);
            story.assert_one_file().await;
        });
    }
}
