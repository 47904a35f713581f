//! From a line of a log to a file: a sender follows logs through rotations, and two collectors store its lines.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;

use super::cluster::{Cluster, numbers};
use super::logs::{Logs, lines_of};
use super::story::{night, text};
use super::{Breakage, World, simulate};
use crate::testing::seeds;

const SENDER: usize = 2;
pub const LOGS: [&str; 2] = ["/logs/a.log", "/logs/b.log"];
/// Each log begins with so many lines that all logs share. They have the number 0.
const HEADINGS: [usize; 3] = [0, 1, 60];

/// The program that writes the logs, and the job that rotates them.
pub struct Writer {
    world: Arc<World>,
    pub last_line: usize,
    heading_lines: usize,
    /// How many files have got a heading.
    headings: usize,
    copies_and_truncates: bool,
    /// The log that has been copied, and is truncated next. Nothing is written in between, as no reader could be sure to see it.
    copied: Option<&'static str>,
    rotations: usize,
}

fn rotated(log: &str, number: usize) -> PathBuf {
    format!("{log}.{number}").into()
}

impl Writer {
    pub fn new(world: Arc<World>, heading_lines: usize, copies_and_truncates: bool) -> Self {
        Self { world, last_line: 0, heading_lines, headings: 0, copies_and_truncates, copied: None, rotations: 0 }
    }

    fn act(&mut self, logs: &mut Logs) {
        let log = self.world.pick(&LOGS);
        if self.copied.is_some() {
            self.truncate(logs);
        } else if self.world.one_in(8)
            && logs.names.get(&PathBuf::from(log)).is_some_and(|file| !file.lock().bytes.is_empty())
        {
            self.rotate(logs, log);
        } else {
            self.append(logs, log);
        }
    }

    pub fn truncate(&mut self, logs: &mut Logs) {
        let copied = self.copied.take().expect("a log is truncated only after it is copied");
        self.world.note(("truncate", copied));
        let file = &mut *logs.names[&PathBuf::from(copied)].lock();
        file.bytes.clear();
        file.synced_len = 0;
        file.modified_ms = self.world.now_ms();
    }

    pub fn append(&mut self, logs: &mut Logs, log: &str) {
        let now_ms = self.world.now_ms();
        let file = logs
            .names
            .get(&PathBuf::from(log))
            .cloned()
            .unwrap_or_else(|| logs.create(log.as_ref(), Vec::new(), now_ms));
        let file = &mut *file.lock();
        let is_new = file.bytes.is_empty();
        let count = 1 + self.world.below(self.world.pick(&[3, 80]));
        self.world.note(("write", log, self.last_line + 1, count));
        let headings = std::iter::repeat_n(0, if is_new { self.heading_lines } else { 0 });
        file.bytes.extend(lines_of(headings.chain(self.last_line + 1..=self.last_line + count)));
        self.last_line += count;
        file.modified_ms = now_ms;
        if is_new {
            self.headings += 1;
            file.synced_len = file.bytes.len();
        }
    }

    pub fn rotate(&mut self, logs: &mut Logs, log: &'static str) {
        self.world.note(("rotate", log));
        self.rotations += 1;
        for number in (1..self.rotations).rev() {
            logs.rename(&rotated(log, number), &rotated(log, number + 1));
        }
        if self.copies_and_truncates {
            let bytes = logs.names[&PathBuf::from(log)].lock().bytes.clone();
            logs.create(&rotated(log, 1), bytes, self.world.now_ms());
            self.copied = Some(log);
        } else {
            logs.rename(log.as_ref(), &rotated(log, 1));
        }
    }
}

fn sender_text(world: &World, pattern: &str) -> String {
    let kind = world.pick(&["memory", "file"]);
    let capacity = world.pick(&[50, 1_000_000]);
    let group = world.pick(&["failover", "load_balance"]);
    let mut text = format!(
        "a.sources=t\na.sources.t.type=TAILDIR\na.sources.t.filegroups=f\na.sources.t.filegroups.f=/logs/{pattern}\n\
         a.sources.t.positionFile=/positions/p\na.channels.c.type={kind}\na.channels.c.capacity={capacity}\n\
         a.sinkgroups=g\na.sinkgroups.g.sinks=k1 k2\na.sinkgroups.g.processor.type={group}\n"
    );
    let mut sinks = vec![("k1", "c", 1), ("k2", "c", 2)];
    if world.one_in(3) {
        // Each batch is then spread over two journals.
        text += "a.channels=c d\na.channels.d.type=memory\na.sources.t.channels=c d\na.sources.t.selector.type=load_balancing\na.sinks=k1 k2 k3\n";
        sinks.push(("k3", "d", 1));
    } else {
        text += "a.channels=c\na.sources.t.channels=c\na.sinks=k1 k2\n";
    }
    for (name, channel, port) in sinks {
        text += &"~type=avro\n~hostname=x\n~channel=".replace('~', &format!("a.sinks.{name}."));
        text += &format!("{channel}\na.sinks.{name}.port={port}\n");
    }
    text
}

/// The numbers of all lines in the store, in order.
pub fn stored(cluster: &Cluster) -> Vec<usize> {
    let hdfs = cluster.hdfs.lock();
    let files = hdfs.files.iter().filter(|(path, _)| path.starts_with("/t/") && path.contains("FlumeData"));
    let mut all: Vec<_> = files.flat_map(|(path, file)| numbers(path, &file.bytes)).collect();
    all.sort_unstable();
    all
}

pub async fn until_all_is_sent(cluster: &Cluster, sender: usize) {
    sleep(Duration::from_secs(15)).await;
    let is_done = || {
        let status = cluster.nodes[sender].running().unwrap().1.status();
        let has_read_all =
            status.sources.iter().flat_map(|source| &source.reading).all(|reading| reading.unread_bytes == 0);
        has_read_all && status.channels.iter().all(|channel| channel.undelivered == 0)
    };
    for _ in 0..2 {
        cluster.world.until("the sender to send all", is_done).await;
        sleep(Duration::from_secs(3)).await;
    }
}

/// What the sender on the second node reports of its files.
pub fn problems(cluster: &Cluster) -> Vec<String> {
    let Some((_, sender)) = cluster.nodes[1].running() else { return Vec::new() };
    let readings = sender.status().sources.into_iter().filter_map(|source| source.reading);
    readings.flat_map(|reading| reading.problems).map(|problem| problem.text).collect()
}

fn run(seed: u64, breakage: Option<Breakage>) {
    simulate(seed, night("23:00:00"), async |world| {
        *world.breakage.lock() = breakage;
        let cluster = Cluster::new(world.clone(), 3);
        cluster.sizes.lock().connections = world.pick(&[0, 100]);
        let collector = text(&["k"], "hdfs.path=hdfs://nn:8020/t/d");
        let pattern = world.pick(&[r"[ab]\\.log", r"[ab]\\.log.*"]);
        let texts = [collector.clone(), collector, sender_text(&world, pattern)];
        let writer = Arc::new(Mutex::new(Writer::new(world.clone(), world.pick(&HEADINGS), world.one_in(2))));
        for (node, text) in texts.iter().enumerate() {
            cluster.start(node, text, i64::MAX).await;
        }
        sleep(Duration::from_secs(1)).await;
        let logs = &cluster.nodes[SENDER].logs;
        let meddler = writer.clone();
        logs.lock().meddle = Some(Box::new(move |logs| {
            let mut writer = meddler.lock();
            if writer.rotations < 12 && writer.world.one_in(25) {
                writer.act(logs);
            }
        }));
        world.fault_rate.store(world.pick(&[0, 20, 100]), Relaxed);

        let mut never_on_disk = BTreeSet::new();
        for _ in 0..60 {
            writer.lock().act(&mut logs.lock());
            world.pause(600).await;
            if writer.lock().copied.is_some() {
                writer.lock().act(&mut logs.lock());
            }
            let node = world.pick(&[0, 1, SENDER, SENDER]);
            match (cluster.nodes[node].running(), world.below(12)) {
                (None, ..6) => cluster.start(node, &texts[node], world.pick(&[i64::MAX, i64::MAX, 60])).await,
                (Some((process, _)), 0 | 1) => process.die_after(world.below(30) as i64),
                (Some(_), 2) if writer.lock().copied.is_none() => {
                    cluster.nodes[node].kill();
                    cluster.nodes[node].platter.lock().lose_power(&world);
                    cluster.lose_reply_marks(node);
                    never_on_disk.extend(numbers("lost", &cluster.nodes[node].logs.lock().lose_power(&world)));
                }
                (Some(_), 3) if node == SENDER && writer.lock().copied.is_none() => {
                    cluster.nodes[node].terminate().await
                }
                _ => {}
            }
        }

        world.fault_rate.store(0, Relaxed);
        logs.lock().meddle = None;
        writer.lock().act(&mut logs.lock());
        while writer.lock().copied.is_some() {
            writer.lock().act(&mut logs.lock());
        }
        for (node, text) in texts.iter().enumerate() {
            cluster.start(node, text, i64::MAX).await;
        }
        until_all_is_sent(&cluster, SENDER).await;
        for node in [SENDER, 0, 1] {
            cluster.drain_one(node).await;
        }
        let writer = writer.lock();
        let headings = std::iter::repeat_n(0, writer.headings * writer.heading_lines);
        let expected: Vec<_> =
            headings.chain((1..=writer.last_line).filter(|line| !never_on_disk.contains(line))).collect();
        let stored = stored(&cluster);
        let difference = stored.iter().zip(&expected).find(|(found, expected)| found != expected);
        assert!(
            stored == expected,
            "{} lines for {}; the first difference is {difference:?}",
            stored.len(),
            expected.len()
        );
    });
}

#[test]
fn each_line_is_stored_once_through_rotations_kills_and_lost_replies() {
    for seed in seeds(60) {
        run(seed.seed(), None);
    }
}

#[test]
fn a_sender_that_did_not_sync_its_logs_would_be_found_out() {
    let fails = |seed| std::panic::catch_unwind(|| run(seed, Some(Breakage::LogIsNotSynced))).is_err();
    assert!((0..60).any(fails));
}

/// One collector, and a sender on the second node.
pub fn pair_of_texts(settings: &str) -> [String; 2] {
    let sender = "a.sources=t\na.sources.t.type=TAILDIR\na.sources.t.filegroups=f\na.sources.t.filegroups.f=/logs/a.log\n\
        a.sources.t.positionFile=/positions/p\na.sources.t.channels=c\na.channels=c\na.channels.c.type=file\n\
        a.sources.t.interceptors=i\na.sources.t.interceptors.i.type=timestamp\n\
        a.sinks=k\na.sinks.k.type=avro\na.sinks.k.hostname=x\na.sinks.k.port=1\na.sinks.k.channel=c\n";
    [text(&["k"], settings), sender.to_owned()]
}

pub fn write_lines(cluster: &Cluster, node: usize, lines: std::ops::Range<usize>) {
    let now_ms = cluster.world.now_ms();
    let logs = &mut *cluster.nodes[node].logs.lock();
    let log = logs
        .names
        .get(&PathBuf::from(LOGS[0]))
        .cloned()
        .unwrap_or_else(|| logs.create(LOGS[0].as_ref(), Vec::new(), now_ms));
    log.lock().bytes.extend(lines_of(lines));
}

#[test]
fn a_marker_waits_for_a_stalled_sender_and_not_for_an_idle_one() {
    simulate(1, night("23:50:00"), async |world| {
        let cluster = Cluster::new(world.clone(), 2);
        let texts = pair_of_texts(
            "hdfs.path=hdfs://nn:8020/t/%Y%m%d%H partition.marker=_SUCCESS partition.delay=60 partition.quiet=10 partition.maxDelay=7200",
        );
        let until = async |time| sleep(Duration::from_millis((night(time) - world.now_ms()) as u64)).await;
        let is_marked = |directory: &str| cluster.hdfs.lock().marked.contains_key(directory);
        cluster.start(0, &texts[0], i64::MAX).await;
        cluster.start(1, &texts[1], i64::MAX).await;
        write_lines(&cluster, 1, 0..3);
        until("00:02:00").await;
        assert!(is_marked("/t/2024030423"), "the sender is idle");

        write_lines(&cluster, 1, 3..6);
        until("00:30:00").await;
        cluster.nodes[1].kill();
        until("01:20:00").await;
        assert!(!is_marked("/t/2024030500"), "the sender is stalled");
        let status = cluster.nodes[0].running().unwrap().1.status();
        assert_eq!(status.partitions[0].awaited, [status.sources[0].fleet[0].name.clone()]);
        cluster.start(1, &texts[1], i64::MAX).await;
        until("01:21:00").await;
        assert!(is_marked("/t/2024030500"));

        write_lines(&cluster, 1, 6..9);
        until("01:22:00").await;
        cluster.drain_one(1).await;
        until("02:02:00").await;
        assert!(is_marked("/t/2024030501"), "the sender has been drained");
    });
}

#[test]
fn a_clone_of_a_sender_loses_nothing_and_shows_at_the_collector() {
    simulate(1, night("23:00:00"), async |world| {
        let cluster = Cluster::new(world, 3);
        let texts = pair_of_texts("hdfs.path=hdfs://nn:8020/t/d");
        cluster.start(0, &texts[0], i64::MAX).await;
        cluster.start(1, &texts[1], i64::MAX).await;
        write_lines(&cluster, 1, 0..3);
        until_all_is_sent(&cluster, 1).await;
        *cluster.nodes[2].platter.lock() = cluster.nodes[1].platter.lock().image();
        write_lines(&cluster, 1, 3..6);
        until_all_is_sent(&cluster, 1).await;
        let has_seen_a_copy =
            || cluster.nodes[0].running().unwrap().1.status().sources[0].fleet[0].reused_numbers_ms.is_some();
        assert!(!has_seen_a_copy());

        cluster.start(2, &texts[1], i64::MAX).await;
        write_lines(&cluster, 2, 6..9);
        until_all_is_sent(&cluster, 2).await;
        assert!(has_seen_a_copy());
        cluster.drain_one(0).await;
        assert_eq!(stored(&cluster), Vec::from_iter(0..9));
    });
}
