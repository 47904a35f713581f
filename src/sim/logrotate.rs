//! A sender beside `logrotate`, with each of its usual options. The sender is stopped and killed at random.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;

use super::cluster::{Cluster, Node};
use super::logs::{Logs, gzip, lines_of};
use super::sending::{pair_of_texts, problems, stored, until_all_is_sent};
use super::story::night;
use super::{World, simulate};
use crate::base::limits::LATELY;
use crate::testing::seeds;

const LOG: &str = "/logs/a.log";
/// A second log, whose name could be that of a copy.
const SIBLING: &str = "/logs/a-2.log";
const STEPS: usize = 30;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Compression {
    None,
    AtOnce,
    Delayed,
}

/// The time of change that an archive gets.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ArchiveTime {
    OfItsLog,
    /// That of its log, in whole seconds.
    Rounded,
    /// That of the compressing, as with Log4j.
    Own,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Naming {
    /// `a.log.1`, and each rotation raises the numbers.
    Numbers,
    /// `a.1.log`, likewise.
    NumbersBeforeExtension,
    /// `a.log-20240301`
    Dates,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pace {
    Even,
    /// Lines and kills also come after `logrotate` has looked at its logs. Some pauses are so long that the sender forgets
    /// the files that have gone.
    Uneven,
}

/// The logs' writer, and `logrotate` with its options.
struct Machine {
    world: Arc<World>,
    pace: Pace,
    copies_and_truncates: bool,
    compression: Compression,
    archive_time: ArchiveTime,
    naming: Naming,
    /// Rotated files then go into a directory below.
    has_olddir: bool,
    /// Each log then begins with the number 0.
    has_heading: bool,
    /// [`SIBLING`] then gets the same lines as [`LOG`].
    is_mirrored: bool,
    rotations: usize,
    last_line: usize,
    /// The numbers of all lines that were written.
    written: Vec<usize>,
}

impl Machine {
    fn new(world: &Arc<World>, pace: Pace) -> Self {
        Self {
            world: world.clone(),
            pace,
            copies_and_truncates: world.one_in(2),
            compression: world.pick(&[Compression::None, Compression::AtOnce, Compression::Delayed]),
            archive_time: world.pick(&[ArchiveTime::OfItsLog, ArchiveTime::Rounded, ArchiveTime::Own]),
            naming: world.pick(&[Naming::Numbers, Naming::NumbersBeforeExtension, Naming::Dates]),
            has_olddir: world.one_in(3),
            has_heading: world.one_in(2),
            is_mirrored: world.one_in(3),
            rotations: 0,
            last_line: 0,
            written: Vec::new(),
        }
    }

    fn logs(&self) -> &'static [&'static str] {
        if self.is_mirrored { &[LOG, SIBLING] } else { &[LOG] }
    }

    fn append(&mut self, logs: &mut Logs, numbers: &[usize]) {
        self.world.note(("write", numbers.first(), numbers.len()));
        for log in self.logs() {
            let file = &mut *logs.names[Path::new(log)].lock();
            file.bytes.extend(lines_of(numbers.iter().copied()));
            file.modified_ms = self.world.now_ms();
            self.written.extend(numbers);
        }
    }

    fn write_lines(&mut self, logs: &mut Logs) {
        let count = 1 + self.world.below(self.world.pick(&[3, 80]));
        let numbers = Vec::from_iter(self.last_line + 1..=self.last_line + count);
        self.last_line += count;
        self.append(logs, &numbers);
    }

    fn write_heading(&mut self, logs: &mut Logs) {
        if self.has_heading {
            self.append(logs, &[0]);
        }
    }

    /// A log with only its heading is not truncated. It would have the same bytes again, which no reader can notice.
    async fn rotate(&mut self, sender: &Node) {
        let logs = &*sender.logs;
        let lines = logs.lock().names[Path::new(LOG)].lock().bytes.iter().filter(|byte| **byte == b'\n').count();
        if self.has_heading && self.copies_and_truncates && lines == 1 {
            return;
        }
        if self.archive_time == ArchiveTime::Rounded {
            // Two archives with the same second would have no order.
            sleep(Duration::from_secs(1)).await;
        }
        self.world.note("rotate");
        self.rotations += 1;
        let times_ms =
            Vec::from_iter(self.logs().iter().map(|log| logs.lock().names[Path::new(log)].lock().modified_ms));
        if self.pace == Pace::Uneven && self.world.one_in(2) {
            self.pause().await;
            self.write_lines(&mut logs.lock());
            sleep(Duration::from_millis(1200)).await;
            if self.world.one_in(2) {
                sender.kill();
            }
        }
        for (log, log_ms) in self.logs().iter().zip(times_ms) {
            self.rotate_one(logs, log, log_ms).await;
        }
        self.write_heading(&mut logs.lock());
    }

    /// The name that a log gets by the rotation with this number.
    fn rotated(&self, log: &str, rotation: usize) -> PathBuf {
        match self.naming {
            Naming::Dates => format!("{}-{}", self.moved(log), 20240300 + rotation).into(),
            Naming::Numbers | Naming::NumbersBeforeExtension => self.numbered(log, 1).into(),
        }
    }

    fn numbered(&self, log: &str, number: usize) -> String {
        let log = self.moved(log);
        match self.naming {
            Naming::NumbersBeforeExtension => log.replace(".log", &format!(".{number}.log")),
            Naming::Numbers | Naming::Dates => format!("{log}.{number}"),
        }
    }

    fn moved(&self, log: &str) -> String {
        if self.has_olddir { log.replace("/logs/", "/logs/old/") } else { log.to_owned() }
    }

    /// The time between two steps of a rotation, in which the sender may look.
    async fn pause(&self) {
        sleep(Duration::from_millis(self.world.pick(&[5, 5, 5, 1200]))).await;
    }

    /// `log_ms` is the log's time of change when the rotation began.
    async fn rotate_one(&self, logs: &Mutex<Logs>, log: &str, log_ms: i64) {
        if self.compression == Compression::Delayed {
            self.compress(logs, &self.rotated(log, self.rotations - 1), None).await;
        }
        for number in (1..self.rotations).rev() {
            for ending in ["", ".gz"] {
                let [old, new] = [number, number + 1].map(|number| self.numbered(log, number) + ending);
                logs.lock().rename(old.as_ref(), new.as_ref());
            }
        }
        self.pause().await;

        let rotated = self.rotated(log, self.rotations);
        if self.copies_and_truncates {
            let file = logs.lock().names[Path::new(log)].clone();
            logs.lock().create(&rotated, file.lock().bytes.clone(), self.world.now_ms());
            self.pause().await;
            file.lock().bytes.clear();
            file.lock().modified_ms = self.world.now_ms();
        } else {
            logs.lock().rename(log.as_ref(), &rotated);
            self.pause().await;
            logs.lock().create(log.as_ref(), Vec::new(), self.world.now_ms());
        }
        if self.compression == Compression::AtOnce {
            self.compress(logs, &rotated, Some(log_ms)).await;
        }
    }

    /// `log_ms` is the log's time of change, if this rotation has seen it. `logrotate` prefers that to the time of a copy.
    async fn compress(&self, logs: &Mutex<Logs>, path: &Path, log_ms: Option<i64>) {
        let Some(plain) = logs.lock().names.get(path).cloned() else { return };
        self.pause().await;
        let archive = logs.lock().create(&path.with_added_extension("gz"), Vec::new(), self.world.now_ms());
        self.pause().await;
        archive.lock().bytes = gzip(&plain.lock().bytes);
        let log_ms = log_ms.unwrap_or(plain.lock().modified_ms);
        archive.lock().modified_ms = match self.archive_time {
            ArchiveTime::OfItsLog => log_ms,
            ArchiveTime::Rounded => log_ms - log_ms % 1000,
            ArchiveTime::Own => self.world.now_ms(),
        };
        logs.lock().names.remove(path);
    }
}

fn run(seed: u64, pace: Pace) {
    simulate(seed, night("23:00:00"), async |world| {
        let mut machine = Machine::new(&world, pace);
        let pattern = world.pick(&[r".*\\.log", ".*"]);
        let cluster = Cluster::new(world.clone(), 2);
        // Without descriptors to spare, the sender closes each log after each batch.
        let descriptors = world.pick(&[0, 100]);
        cluster.sizes.lock().connections = descriptors;
        let has_outages = world.one_in(2);
        let Machine {
            copies_and_truncates,
            compression,
            archive_time,
            naming,
            has_olddir,
            has_heading,
            is_mirrored,
            ..
        } = machine;
        let setting = format!(
            "{pattern} copytruncate={copies_and_truncates} {compression:?} {archive_time:?} {naming:?} olddir={has_olddir} heading={has_heading} mirror={is_mirrored} descriptors={descriptors} outages={has_outages}"
        );
        let [collector, sender] = pair_of_texts("hdfs.path=hdfs://nn:8020/t/d");
        let sender = sender.replace(LOG, &format!("/logs/{pattern}"));
        let sender = sender + "a.channels.c.capacity=10\na.channels.c.transactionCapacity=10\n";
        let logs = &cluster.nodes[1].logs;
        for log in machine.logs() {
            logs.lock().create(log.as_ref(), Vec::new(), world.now_ms());
        }
        machine.write_heading(&mut logs.lock());
        cluster.start(0, &collector, i64::MAX).await;
        cluster.start(1, &sender, i64::MAX).await;

        for _ in 0..STEPS {
            sleep(Duration::from_millis(world.pick(&[100, 1500, 8000]))).await;
            if pace == Pace::Uneven && world.one_in(STEPS) {
                sleep(LATELY + Duration::from_secs(70)).await;
            }
            assert!(problems(&cluster).is_empty(), "{setting}: {:?}", problems(&cluster));
            // While the collector is down, the sender's channel fills, and lines wait in their logs.
            match (has_outages && world.one_in(6), cluster.nodes[0].running()) {
                (true, Some(_)) => cluster.nodes[0].kill(),
                (true, None) => cluster.start(0, &collector, i64::MAX).await,
                (false, _) => {}
            }
            match (world.below(8), cluster.nodes[1].running()) {
                (0..3, _) => machine.write_lines(&mut logs.lock()),
                (3..6, _) => machine.rotate(&cluster.nodes[1]).await,
                (6, Some(_)) => cluster.nodes[1].kill(),
                (_, Some(_)) => cluster.nodes[1].terminate().await,
                (_, None) => cluster.start(1, &sender, i64::MAX).await,
            }
        }

        cluster.start(0, &collector, i64::MAX).await;
        cluster.start(1, &sender, i64::MAX).await;
        until_all_is_sent(&cluster, 1).await;
        assert!(problems(&cluster).is_empty(), "{setting}: {:?}", problems(&cluster));
        cluster.drain_one(0).await;
        machine.written.sort_unstable();
        let stored = stored(&cluster);
        let difference = stored.iter().zip(&machine.written).find(|(found, written)| found != written);
        assert!(
            stored == machine.written,
            "{setting}: {} lines for {}; the first difference is {difference:?}",
            stored.len(),
            machine.written.len()
        );
    });
}

#[test]
fn each_line_is_stored_once_and_nothing_is_reported_as_lost() {
    for seed in seeds(100) {
        run(seed.seed(), Pace::Even);
    }
}

#[test]
fn each_line_is_stored_once_at_an_uneven_pace() {
    for seed in seeds(50) {
        run(seed.seed(), Pace::Uneven);
    }
}

#[test]
fn an_archive_is_not_taken_for_that_of_a_log_which_was_written_when_it_was_finished() {
    run(1807, Pace::Even);
}

#[test]
fn the_archive_of_an_open_and_unread_log_is_not_taken_for_that_of_the_next_one() {
    run(1126, Pace::Even);
}

#[test]
fn a_copy_is_read_if_a_full_channel_has_taken_only_the_heading_of_its_log() {
    run(4489, Pace::Even);
}

#[test]
fn a_short_log_that_has_its_archive_does_not_take_an_earlier_one_after_a_restart() {
    run(344, Pace::Uneven);
}

#[test]
fn a_log_with_only_its_heading_is_no_copy_of_an_earlier_one_that_has_been_compressed() {
    run(167, Pace::Even);
    run(218, Pace::Even);
}
