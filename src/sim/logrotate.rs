//! A sender beside `logrotate`, with each of its usual options. The sender is stopped and killed at random.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use flate2::write::GzEncoder;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::cluster::Cluster;
use super::logs::Logs;
use super::sending::{pair_of_texts, stored, until_all_is_sent};
use super::story::night;
use super::{World, simulate};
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

/// The logs' writer, and `logrotate` with its options.
struct Machine {
    world: Arc<World>,
    copies_and_truncates: bool,
    compression: Compression,
    uses_dates: bool,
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
    fn new(world: &Arc<World>) -> Self {
        Self {
            world: world.clone(),
            copies_and_truncates: world.one_in(2),
            compression: world.pick(&[Compression::None, Compression::AtOnce, Compression::Delayed]),
            uses_dates: world.one_in(3),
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
            file.bytes.extend(numbers.iter().flat_map(|number| format!("{number:020}\n").into_bytes()));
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
    async fn rotate(&mut self, logs: &Mutex<Logs>) {
        let lines = logs.lock().names[Path::new(LOG)].lock().bytes.iter().filter(|byte| **byte == b'\n').count();
        if self.has_heading && self.copies_and_truncates && lines == 1 {
            return;
        }
        self.world.note("rotate");
        self.rotations += 1;
        for log in self.logs() {
            self.rotate_one(logs, log).await;
        }
        self.write_heading(&mut logs.lock());
    }

    /// The name that a log gets by the rotation with this number.
    fn rotated(&self, log: &str, rotation: usize) -> PathBuf {
        if self.uses_dates { format!("{log}-{}", 20240300 + rotation).into() } else { format!("{log}.1").into() }
    }

    /// The time between two steps of a rotation, in which the sender may look.
    async fn pause(&self) {
        sleep(Duration::from_millis(self.world.pick(&[5, 5, 5, 1200]))).await;
    }

    async fn rotate_one(&self, logs: &Mutex<Logs>, log: &str) {
        if self.compression == Compression::Delayed {
            self.compress(logs, &self.rotated(log, self.rotations - 1)).await;
        }
        for number in (1..self.rotations).rev() {
            for ending in ["", ".gz"] {
                let [old, new] = [number, number + 1].map(|number| format!("{log}.{number}{ending}"));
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
            self.compress(logs, &rotated).await;
        }
    }

    async fn compress(&self, logs: &Mutex<Logs>, path: &Path) {
        let Some(plain) = logs.lock().names.get(path).cloned() else { return };
        self.pause().await;
        let archive = logs.lock().create(&path.with_added_extension("gz"), Vec::new(), self.world.now_ms());
        self.pause().await;
        let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(&plain.lock().bytes).unwrap();
        archive.lock().bytes = encoder.finish().unwrap();
        archive.lock().modified_ms = plain.lock().modified_ms;
        logs.lock().names.remove(path);
    }
}

fn problems(cluster: &Cluster) -> Vec<String> {
    let Some((_, sender)) = cluster.nodes[1].running() else { return Vec::new() };
    let readings = sender.status().sources.into_iter().filter_map(|source| source.reading);
    readings.flat_map(|reading| reading.problems).map(|problem| problem.text).collect()
}

fn run(seed: u64) {
    simulate(seed, night("23:00:00"), async |world| {
        let mut machine = Machine::new(&world);
        let pattern = world.pick(&[r".*\\.log", ".*"]);
        let cluster = Cluster::new(world.clone(), 2);
        // Without descriptors to spare, the sender closes each log after each batch.
        let descriptors = world.pick(&[0, 100]);
        cluster.sizes.lock().connections = descriptors;
        let Machine { copies_and_truncates, compression, uses_dates, has_heading, is_mirrored, .. } = machine;
        let setting = format!(
            "{pattern} copytruncate={copies_and_truncates} {compression:?} dates={uses_dates} heading={has_heading} mirror={is_mirrored} descriptors={descriptors}"
        );
        let [collector, sender] = pair_of_texts("hdfs.path=hdfs://nn:8020/t/d");
        let sender = sender.replace(LOG, &format!("/logs/{pattern}"));
        let logs = &cluster.nodes[1].logs;
        for log in machine.logs() {
            logs.lock().create(log.as_ref(), Vec::new(), world.now_ms());
        }
        machine.write_heading(&mut logs.lock());
        cluster.start(0, &collector, i64::MAX).await;
        cluster.start(1, &sender, i64::MAX).await;

        for _ in 0..STEPS {
            sleep(Duration::from_millis(world.pick(&[100, 1500, 8000]))).await;
            assert!(problems(&cluster).is_empty(), "{setting}: {:?}", problems(&cluster));
            match (world.below(8), cluster.nodes[1].running()) {
                (0..3, _) => machine.write_lines(&mut logs.lock()),
                (3..6, _) => machine.rotate(logs).await,
                (6, Some(_)) => cluster.nodes[1].kill(),
                (_, Some(_)) => cluster.nodes[1].terminate().await,
                (_, None) => cluster.start(1, &sender, i64::MAX).await,
            }
        }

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
        run(seed.seed());
    }
}
