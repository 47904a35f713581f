//! Stories in which a marker could come too early, or never. They have the default times.

use std::sync::atomic::Ordering::Relaxed;

use super::manifests::manifest_of;
use super::story::{Story, night, tell};
use crate::base::limits::{FAR_FUTURE_DIRECTORIES, UNMARKED_DIRECTORIES};
use crate::base::path::split_path;
use crate::partition::{Verdict, retire_sender};
use crate::store::Address;

const HOURLY: &str = "hdfs.path=hdfs://nn/t/%{k}/%Y%m%d%H partition.marker=_SUCCESS";
const NAMED: &str = "partition.senderHeader=host partition.manifest=_manifest.json";
const BEFORE_MIDNIGHT: &str = "/t/p/2024030423";
const MINUTE: i64 = 60_000;

impl Story {
    pub fn state_dir(&self) -> String {
        let hdfs = self.cluster.hdfs.lock();
        let state = hdfs.files.keys().find(|path| path.contains("/.millpond/") && path.ends_with(".json"));
        split_path(state.unwrap()).0.to_owned()
    }

    pub fn store(&self, node: usize) -> std::sync::Arc<crate::store::Store> {
        self.cluster.nodes[node].running().unwrap().1.pool.services.stores.get(&Address::new(None))
    }

    /// The kinds that `status` shows.
    pub fn faults(&self, node: usize) -> Vec<String> {
        crate::app::monitor::faults::all(&self.status(node), None, false).into_iter().map(|fault| fault.kind).collect()
    }

    #[track_caller]
    pub fn assert_waits_for(&self, end_ms: i64, words: &str) {
        let verdict = self.verdict(0, end_ms);
        assert!(matches!(&verdict, Verdict::Waiting(why) if why.contains(words)), "{verdict:?}");
    }
}

#[test]
fn a_sender_that_returns_with_a_backlog_holds_the_later_periods_until_it_has_reached_them() {
    tell(night("21:50:00"), 1, &["k"], HOURLY, async |story| {
        story.until(night("00:02:00")).await;
        // It was away from 22:00 on, and sends ten minutes of events in each minute.
        let backlog = |now| night("22:00:00") + (now - night("00:02:00")) * 10;
        story.send(0, night("23:59:00")).await;
        story.stream(0, night("00:13:55"), backlog).await;
        assert_eq!(story.marked(BEFORE_MIDNIGHT), None);
        story.until(night("00:17:00")).await;
        let in_the_hour = story.sent_before(night("00:00:00")).unwrap() - story.sent_before(night("23:00:00")).unwrap();
        assert_eq!(story.marked(BEFORE_MIDNIGHT), Some(in_the_hour));
    });
}

#[test]
fn a_sender_of_only_old_times_holds_no_marker_past_max_delay() {
    tell(night("23:30:00"), 1, &["k"], &format!("{HOURLY} partition.maxDelay=1800"), async |story| {
        story.send(0, story.now()).await;
        story.stream(0, night("00:29:00"), |_| night("13:00:00")).await;
        assert_eq!(story.marked(BEFORE_MIDNIGHT), None);
        story.stream(0, night("00:33:00"), |_| night("13:00:00")).await;
        assert_eq!(story.marked(BEFORE_MIDNIGHT), Some(1));
    });
}

#[test]
fn a_line_without_a_readable_time_or_from_the_future_does_not_let_its_sender_pass() {
    let settings = format!("hdfs.path=hdfs://nn/t/%Y%m%d%H partition.marker=_SUCCESS {NAMED}");
    let event_time = "=i .i.type=event_time .i.header=k";
    let with_a_script = "=s+i .s.type=timestamp .i.type=script .i.file=time_from_k.rhai";
    for chain in [event_time, with_a_script] {
        tell(night("23:50:00"), 1, &["k"], &settings, async |story| {
            let lines = chain.split(' ').map(|key| format!("a.sources.r.interceptors{}\n", key.replace('+', " ")));
            assert!(story.cluster.configure(0, &format!("{}{}", story.text, String::from_iter(lines))).await);
            let send = async |time| assert!(story.cluster.send(0, &[(story.now(), time)]).await);
            send("1709595600000").await;
            story.until(night("00:01:00")).await;
            send("at com.example.Main.run").await;
            let two_hours_ahead = "1709604000000";
            send(two_hours_ahead).await;
            story.until(night("00:20:00")).await;
            story.assert_waits_for(night("00:00:00"), "sender web1");
            send("1709596200000").await;
            send("1709596801000").await;
            story.until(night("00:24:00")).await;
            assert_eq!(story.marked("/t/2024030423"), Some(2));
        });
    }
}

#[test]
fn a_watermark_from_a_clock_that_was_ahead_is_set_back() {
    for restarts in [false, true] {
        tell(night("23:10:00"), 1, &["k"], "hdfs.path=hdfs://nn/t/%{k}/%Y%m%d%H", async |story| {
            story.cluster.nodes[0].skew_ms.store(365 * 24 * 60 * MINUTE, Relaxed);
            story.until(night("23:40:00")).await;
            assert!(story.status(0).partitions[0].watermark > Some(night("12:00:00")));
            if restarts {
                story.cluster.nodes[0].kill();
            }
            story.cluster.nodes[0].skew_ms.store(0, Relaxed);
            let with_markers = format!("{}a.sinks.k.partition.marker=_SUCCESS", story.text);
            if restarts {
                story.cluster.start(0, &with_markers, i64::MAX).await;
            } else {
                assert!(story.cluster.configure(0, &with_markers).await);
            }
            story.stream(0, night("00:04:50"), |now| now.min(night("23:59:59"))).await;
            assert_eq!(story.marked(BEFORE_MIDNIGHT), None);
            story.until(night("00:09:00")).await;
            assert_eq!(story.marked(BEFORE_MIDNIGHT), story.sent_before(night("00:00:00")));
            assert_eq!(story.status(0).sinks[0].stats.late.get(), 0);
        });
    }
}

#[test]
fn a_watermark_ahead_of_the_clock_on_which_markers_may_depend_is_a_fault() {
    tell(night("23:10:00"), 1, &["k"], HOURLY, async |story| {
        story.until(night("23:12:00")).await;
        let ahead = crate::partition::CollectorState::with_watermark("other".to_owned(), Some(night("11:00:00")));
        let file = format!("{}/0000beef.1.retired", story.state_dir());
        story.store(0).publish(&file, serde_json::to_vec(&ahead).unwrap().into()).await.unwrap();
        story.cluster.drain_one(0).await;
        story.start(0).await;
        story.until(night("23:20:00")).await;
        assert_eq!(story.faults(0), ["WATERMARK AHEAD"]);
    });
}

#[test]
fn directories_of_the_far_future_leave_room_for_those_of_the_present() {
    tell(night("23:50:00"), 1, &["k"], HOURLY, async |story| {
        story.until(night("23:51:00")).await;
        // Writing this many files would take the simulation minutes.
        let pipeline = story.cluster.nodes[0].running().unwrap().1;
        let channel = pipeline.channels().remove(0);
        let path = story.status(0).partitions.remove(0).path;
        for hour in 0..UNMARKED_DIRECTORIES as i64 {
            let start = night("00:00:00") * 100 + hour * 60 * MINUTE;
            channel.partitions().directory_awaits_marker(crate::journal::Announcement {
                path: path.clone(),
                directory: format!("/t/far/{hour}"),
                period: crate::java::time::Period { start, end: start + 60 * MINUTE },
            });
        }
        story.until(night("23:53:00")).await;
        assert!(story.cluster.send(0, &[(story.now() * 100, "far"), (story.now(), "p")]).await);
        story.until(night("23:54:00")).await;
        assert_eq!(story.faults(0), ["FUTURE TIMES"]);
        assert_eq!(channel.partitions().periods(&path).directories.len(), FAR_FUTURE_DIRECTORIES + 1);
        drop((channel, pipeline));
        story.until(night("00:08:00")).await;
        assert_eq!(story.marked(BEFORE_MIDNIGHT), Some(1));
    });
}

#[test]
fn an_empty_period_that_ends_between_a_drain_and_the_next_start_is_marked() {
    for keeps_its_disk in [true, false] {
        tell(night("22:30:00"), 1, &["k"], &format!("{HOURLY} partition.expect.k=p"), async |story| {
            story.until(night("22:40:00")).await;
            story.cluster.drain_one(0).await;
            if !keeps_its_disk {
                *story.cluster.nodes[0].platter.lock() = Default::default();
            }
            story.until(night("00:30:00")).await;
            story.start(0).await;
            story.until(night("00:40:00")).await;
            let marked = ["2024030421", "2024030422", "2024030423"].map(|hour| story.marked(&format!("/t/p/{hour}")));
            assert_eq!(marked, [None, Some(0), Some(0)]);
        });
    }
}

#[test]
fn a_retired_sender_holds_no_marker_and_is_awaited_again_once_it_returns() {
    tell(night("23:50:00"), 2, &["k"], &format!("{HOURLY} {NAMED}"), async |story| {
        for node in [0, 1] {
            assert!(story.cluster.send_from("gone", true, node, &[(story.now(), "p")]).await);
        }
        story.until(night("00:10:00")).await;
        story.assert_waits_for(night("00:00:00"), "sender gone");
        retire_sender(&story.store(0), &story.state_dir(), "gone", story.now()).await.unwrap();
        story.until(night("00:14:00")).await;
        assert_eq!(story.marked(BEFORE_MIDNIGHT), Some(2));
        let manifest = manifest_of(&story.cluster.hdfs.lock(), BEFORE_MIDNIGHT).unwrap();
        assert_eq!(Vec::from_iter(manifest.silent_senders), ["gone"]);

        assert!(story.cluster.send_from("gone", true, 0, &[(story.now(), "p")]).await);
        story.until(night("00:20:00")).await;
        story.start(0).await;
        story.until(night("01:20:00")).await;
        story.assert_waits_for(night("01:00:00"), "sender gone");
    });
}

#[test]
fn a_sender_that_was_heard_while_the_clock_was_ahead_can_be_retired() {
    tell(night("23:50:00"), 1, &["k"], &format!("{HOURLY} {NAMED}"), async |story| {
        story.cluster.nodes[0].skew_ms.store(600 * MINUTE, Relaxed);
        story.send(0, story.now()).await;
        story.cluster.nodes[0].skew_ms.store(0, Relaxed);
        story.until(night("00:10:00")).await;
        retire_sender(&story.store(0), &story.state_dir(), "web1", story.now()).await.unwrap();
        story.until(night("00:14:00")).await;
        assert_eq!(story.marked(BEFORE_MIDNIGHT), Some(1));
    });
}

#[test]
fn a_period_names_a_full_journal_and_not_the_clock() {
    tell(night("23:50:00"), 1, &["k"], HOURLY, async |story| {
        story.until(night("23:51:00")).await;
        assert!(story.cluster.configure(0, &format!("{}a.channels.c.capacity=1", story.text)).await);
        story.cluster.hdfs.lock().down = true;
        story.cluster.send(0, &[(story.now(), "p")]).await;
        while story.cluster.send(0, &[(story.now(), "p")]).await {}
        story.until(night("00:10:00")).await;
        story.assert_waits_for(night("00:00:00"), "channel c is full");
        story.cluster.hdfs.lock().down = false;
    });
}

#[test]
fn a_period_names_a_recent_start_and_not_the_clock() {
    tell(night("23:50:00"), 1, &["k"], HOURLY, async |story| {
        story.send(0, story.now()).await;
        story.until(night("00:02:00")).await;
        story.assert_waits_for(night("00:00:00"), "the clock");
        story.cluster.nodes[0].kill();
        story.until(night("00:10:00")).await;
        story.start(0).await;
        story.until(night("00:11:00")).await;
        story.assert_waits_for(night("00:00:00"), "It has just started");
    });
}
