//! Collectors that share a store, what was sent to them, and whether that ended exact.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::disk::{FakeDisk, Platter};
use super::logs::{FakeFiles, Logs};
use super::network::{FakeDialer, Network};
use super::store::{Client, Hdfs};
use super::tmpfs::{FakeTmpfs, Memory};
use super::{Breakage, Process, World};
use crate::app::config::{self, Agent};
use crate::app::pipeline::Pipeline;
use crate::app::pipeline::register::{Register, Remembered};
use crate::base::env::{Env, Machine};
use crate::base::event::{BatchBuilder, RejectStage};
use crate::base::limits::Sizes;
use crate::base::path::split_path;
use crate::format::read::read;
use crate::intake::batcher::Arrival;
use crate::intake::rejects::retry;
use crate::java::hadoop;
use crate::journal::Sums;
use crate::journal::rejects::{RejectFile, RejectLine};
use crate::journal::replies::ReplyMarks;
use crate::sink::{Pool, Services};
use crate::source::tail::TailSource;
use crate::source::{self, Source};

pub struct Cluster {
    pub world: Arc<World>,
    pub hdfs: Arc<Mutex<Hdfs>>,
    pub nodes: Vec<Node>,
    pub network: Arc<Mutex<Network>>,
    pub sent: Mutex<Vec<Sent>>,
    /// For the next start.
    pub sizes: Mutex<Sizes>,
    pub appends: bool,
    pub selection: Selection,
    /// Whether a source may reject a part of a batch, which a retry then brings back apart from the rest.
    pub stops_events: bool,
}

/// The name of the source that senders call.
const AVRO_SOURCE: &str = "r";
/// What `rejects.path` begins with.
pub const SHIPPED: &str = "/shipped/";

/// Which events the channels of the roots `/x/` and `/y/` get.
#[derive(Clone, Copy, PartialEq)]
pub enum Selection {
    All,
    SecondIsOptional,
    ByKey,
}

impl Selection {
    fn selects(self, root: &str, event: &Sent) -> bool {
        self != Self::ByKey || if root == "/x/" { ["p", "q"].contains(&event.key) } else { event.key != "p" }
    }
}

/// The test itself puts the batches, while this is started.
#[derive(Default)]
struct FakeSource(AtomicBool);

#[async_trait::async_trait]
impl Source for FakeSource {
    async fn start(&self) {
        self.0.store(true, Relaxed);
    }

    async fn stop(&self) {
        self.0.store(false, Relaxed);
    }

    fn obstacle(&self) -> Option<String> {
        (!self.0.load(Relaxed)).then(|| "it is stopped".to_owned())
    }
}

#[derive(Default)]
pub struct Node {
    pub platter: Arc<Mutex<Platter>>,
    pub memory: Arc<Mutex<Memory>>,
    /// The memory as it was before some reply.
    old_memory: Arc<Mutex<Memory>>,
    /// The events of calls that a kill has left unanswered, while their reply marks are whole and not read yet.
    unanswered: Mutex<Vec<usize>>,
    pub skew_ms: Arc<AtomicI64>,
    pub started_ms: Mutex<Vec<i64>>,
    /// When each drain began.
    pub drained_ms: Mutex<Vec<i64>>,
    /// How many events the running process has acknowledged to senders.
    acknowledged: AtomicU64,
    /// The log files of the machine.
    pub logs: Arc<Mutex<Logs>>,
    running: Arc<Mutex<Option<Running>>>,
}

type Running = (Arc<Process>, Arc<Pipeline>);

/// An event. Its body is its index.
#[derive(Clone, Debug)]
pub struct Sent {
    pub time_ms: i64,
    pub key: &'static str,
    pub host: &'static str,
    pub outcome: Outcome,
    /// `None` for a record in Kafka.
    pub node: Option<usize>,
    pub sent_ms: i64,
    pub had_right_clock: bool,
    batch: usize,
    /// When it was acknowledged, its collector waited no more for periods that end by this, on each path.
    ready: Arc<BTreeMap<String, Option<i64>>>,
    /// The paths that its collector was no member of then, as after a drain. Nobody waits for it there.
    not_joined: Arc<Vec<String>>,
}

impl Sent {
    pub fn was_unknown_to_the_fleet(&self, root: &str) -> bool {
        self.not_joined.iter().any(|path| path.contains(root))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// The collector was killed before its reply, and the next start could not know that.
    Unknown,
    /// The collector was killed before it kept the batch, so the next start gives the batch up.
    Unanswered,
    Refused,
    Acknowledged(i64),
}

impl Node {
    pub fn running(&self) -> Option<(Arc<Process>, Arc<Pipeline>)> {
        self.running.lock().clone().filter(|(process, _)| process.alive())
    }

    /// Whether the file of the pipeline's reply marks is there.
    fn has_whole_marks(&self, pipeline: &Pipeline) -> bool {
        self.memory.lock().files.get(&pipeline.reply_marks.file_name()).is_some_and(|file| !file.bytes.is_empty())
    }

    pub fn kill(&self) {
        self.running.lock().take().inspect(|(process, _)| process.kill());
    }

    pub async fn terminate(&self) {
        if let Some((process, pipeline)) = self.running() {
            process.world.note("SIGTERM");

            process.call(async move { pipeline.shut_down().await }).await;
        }
        self.kill();
    }
}

impl Cluster {
    pub fn new(world: Arc<World>, nodes: usize) -> Self {
        let sizes = Sizes {
            segment: 4096,
            ledger: 16 << 10,
            records_in_memory: 8192,
            large_record: 8 << 20,
            window: 64 << 10,
            store_budget: 1 << 20,
            file_buffers: 48 << 20,
            part: 100,
            row_group: 100,
            writing: 96 << 20,
            writing_streamable: 32 << 20,
            writing_ahead: 0,
            all_files: 64,
            open_files: 64,
            streamed_files: 64,
            connections: 0,
        };
        Self {
            world,
            hdfs: Arc::default(),
            network: Arc::default(),
            nodes: (0..nodes).map(|_| Node::default()).collect(),
            sent: Mutex::default(),
            sizes: sizes.into(),
            appends: false,
            selection: Selection::All,
            stops_events: false,
        }
    }

    pub fn load(&self, text: &str) -> Agent {
        let values = [("hdfs.append.support".to_owned(), self.appends.to_string())].into();
        let context = config::Context {
            hadoop: Arc::new(hadoop::Conf::new(values).unwrap()),
            working_dir: concat!(env!("CARGO_MANIFEST_DIR"), "/src/sim").into(),
            ..crate::testing::context()
        };
        let loaded = config::load(
            &[config::File { name: "sim".to_owned(), bytes: text.into() }],
            None,
            &context,
            self.world.now_ms(),
        );
        assert_eq!(loaded.errors(), 0, "{:#?}", loaded.findings);
        loaded.agent
    }

    /// The process dies after `fuse` steps.
    pub async fn start(&self, node: usize, text: &str, fuse: i64) {
        let own = &self.nodes[node];
        own.kill();
        self.world.note(("start", node));
        own.started_ms.lock().push(self.world.now_ms());
        let process = Process::new(&self.world, own.skew_ms.clone());
        process.fuse.store(fuse, Relaxed);
        own.acknowledged.store(0, Relaxed);
        let disk = FakeDisk(own.platter.clone(), process.clone());
        let stores = Client(self.hdfs.clone(), process.clone(), Arc::default());
        let tmpfs = FakeTmpfs { memory: own.memory.clone(), process: process.clone() };
        let reply_marks = Arc::new(ReplyMarks::new(Arc::new(tmpfs), process.random()));
        let services = Services {
            stores: Arc::new(stores),
            catalog: process.clone(),
            kafka: process.clone().kafka(),
            collectors: Arc::new(FakeDialer { network: self.network.clone(), process: process.clone() }),
        };
        let env = Env {
            machine: process.clone(),
            disk: Arc::new(disk),
            sizes: *self.sizes.lock(),
            large_buffers: crate::base::budget::Budget::new(0),
        };
        let remembered = Remembered::new(Register::open(env.disk.clone(), "/state/collector".as_ref()));
        let real = source::factory(env.clone(), services.kafka.clone());
        let files = Arc::new(FakeFiles { logs: own.logs.clone(), process: process.clone() });
        let own_env = env.clone();
        let factory: source::Factory = Box::new(move |settings, intake| match settings {
            source::Settings::Avro(_) => Arc::<FakeSource>::default(),
            source::Settings::Tail(settings) => {
                let descriptors = Arc::new(tokio::sync::Semaphore::new(own_env.sizes.connections));
                Arc::new(TailSource::new(&own_env, files.clone(), (**settings).clone(), intake, descriptors))
            }
            _ => real(settings, intake),
        });
        let pool = Pool::new(2, env.sizes, services);
        *own.running.lock() = Some((process, Pipeline::new(env, reply_marks, pool, factory, remembered)));
        self.network.lock().insert(node, own.running.clone());
        if self.configure(node, text).await {
            own.unanswered.lock().clear();
        } else {
            own.kill();
        }
    }

    /// As a power loss or a clean-up does.
    pub fn lose_reply_marks(&self, node: usize) {
        self.world.note(("the reply marks are lost", node));
        self.nodes[node].memory.lock().files.clear();
        for event in std::mem::take(&mut *self.nodes[node].unanswered.lock()) {
            self.sent.lock()[event].outcome = Outcome::Unknown;
        }
    }

    /// For a collector that is down: puts back a copy of its reply marks from before some reply.
    pub async fn restore_old_reply_marks(&self, node: usize) {
        self.lose_reply_marks(node);
        // Nobody kills a collector and restores a file within a tenth of a second.
        tokio::time::sleep(Duration::from_millis(100)).await;
        let mut files = self.nodes[node].old_memory.lock().files.clone();
        if !self.world.has(Breakage::CopiedMarksLookWhole) {
            for file in files.values_mut() {
                file.changed_ms = self.world.now_ms();
            }
        }
        self.nodes[node].memory.lock().files = files;
    }

    pub async fn configure(&self, node: usize, text: &str) -> bool {
        let agent = self.load(text);
        let Some((process, pipeline)) = self.nodes[node].running() else { return false };
        self.world.note(("configure", node));
        let apply = async move {
            for source in pipeline.apply_intake(&agent, Default::default()).await.ok()? {
                source.start().await;
            }
            pipeline.apply_sinks(&agent).await;
            Some(())
        };
        process.call(apply).await.flatten().is_some()
    }

    /// Each event has a time and a value for header `k`.
    pub async fn send(&self, node: usize, events: &[(i64, &'static str)]) -> bool {
        self.send_from("web1", true, node, events).await
    }

    /// Each try gets event numbers of its own, so that the checks can tell the copy of a resent batch from the first.
    pub async fn send_from(
        &self,
        host: &'static str,
        resends: bool,
        node: usize,
        events: &[(i64, &'static str)],
    ) -> bool {
        let Some((process, pipeline)) = self.nodes[node].running() else { return false };
        let Some(intake) =
            pipeline.sources().pop().filter(|own| own.source.obstacle().is_none()).map(|own| own.intake.clone())
        else {
            return false;
        };
        let first = self.sent.lock().len();
        let mut batch = BatchBuilder::default();
        for (&(time_ms, key), number) in events.iter().zip(first..) {
            batch.push(
                &[("k", key), ("timestamp", &time_ms.to_string()), ("host", host)],
                format!("{number:020}").as_bytes(),
            );
            self.sent.lock().push(Sent {
                time_ms,
                key,
                host,
                outcome: Outcome::Unknown,
                node: Some(node),
                sent_ms: self.world.now_ms(),
                had_right_clock: self.nodes[node].skew_ms.load(Relaxed) == 0,
                batch: first,
                ready: Arc::default(),
                not_joined: Arc::default(),
            });
        }

        // Each channel asks for itself, so a sender can hang up between the two.
        let world = self.world.clone();
        let arrival = Arrival {
            abandoned: Some(Arc::new(move || world.fault())),
            is_resent_unless_answered: resends,
            ..Arrival::sent(Instant::now())
        };
        let own = &self.nodes[node];
        // Whether the marks are whole, and the call is not among the answered ones there.
        let is_unanswered = Arc::new(AtomicBool::new(resends));
        let call = {
            let process = process.clone();
            let is_unanswered = is_unanswered.clone();
            let memory = own.memory.clone();
            let old_memory = own.old_memory.clone();
            async move {
                let receipt = intake.put(batch.finish(), arrival).await?;
                if process.world.one_in(3) {
                    old_memory.lock().clone_from(&memory.lock());
                }
                receipt.keep();
                is_unanswered.fetch_and(!process.alive(), Relaxed);
                // The reply.
                process.step();
                receipt.publish();
                Ok::<_, crate::intake::batcher::Refusal>(())
            }
        };
        let outcome = match process.call(call).await {
            Some(Ok(())) => Outcome::Acknowledged(self.world.now_ms()),
            Some(Err(_)) => Outcome::Refused,
            None if is_unanswered.load(Relaxed) && own.has_whole_marks(&pipeline) => {
                own.unanswered.lock().extend(first..first + events.len());
                Outcome::Unanswered
            }
            None => Outcome::Unknown,
        };
        if matches!(outcome, Outcome::Acknowledged(_)) && process.alive() {
            own.acknowledged.fetch_add(events.len() as u64, Relaxed);
        }
        self.world.note(("sent", node, first, events.len(), matches!(outcome, Outcome::Acknowledged(_))));
        let ready: Arc<BTreeMap<_, _>> =
            Arc::new(pipeline.status().partitions.into_iter().map(|view| (view.path, view.collector.ready)).collect());
        let has_joined =
            |path: &String| pipeline.channels().iter().any(|channel| channel.partitions().periods(path).joined);
        let not_joined = Arc::new(Vec::from_iter(ready.keys().filter(|path| !has_joined(path)).cloned()));
        for sent in &mut self.sent.lock()[first..][..events.len()] {
            sent.outcome = outcome;
            sent.had_right_clock &= own.skew_ms.load(Relaxed) == 0;
            sent.ready = ready.clone();
            sent.not_joined = not_joined.clone();
        }
        matches!(outcome, Outcome::Acknowledged(_))
    }

    /// Puts a record in Flume's format into the broker. `partition` counts over all topics.
    pub fn produce(&self, partition: usize, time_ms: i64, key: &'static str) {
        let mut sent = self.sent.lock();
        let mut batch = BatchBuilder::default();
        let host = "web1";
        batch.push(&[("k", key), ("host", host)], format!("{:020}", sent.len()).as_bytes());
        self.world.broker.lock().logs.values_mut().nth(partition).unwrap().append(time_ms, batch.bytes);
        // Only a record that comes after its period's delay may be late.
        let ready = Arc::new([("/x/ /y/".to_owned(), Some(i64::MAX))].into());
        let sent_ms = self.world.now_ms();
        let batch = sent.len();
        sent.push(Sent {
            time_ms,
            key,
            host,
            outcome: Outcome::Acknowledged(sent_ms),
            node: None,
            sent_ms,
            had_right_clock: true,
            batch,
            ready,
            not_joined: Arc::default(),
        });
    }

    /// As `millpond rejects --retry` does for one channel. Returns the sums of its events, unless it has failed.
    pub async fn retry(&self, node: usize, channel: &str) -> Option<Sums> {
        let (process, pipeline) = self.nodes[node].running()?;
        let channel = pipeline.channels().into_iter().find(|own| own.name == channel)?;
        let keeper = pipeline.keeper_in(&channel.dir)?;
        let sources = pipeline.sources_for_retry();
        self.world.note(("retry", node, &channel.name));
        let (done, outcome) = oneshot::channel();
        channel.spawn(async move {
            let order = retry::Order { retry: Some(Default::default()), ..Default::default() };
            let _ = done.send(retry::run(&keeper, &order, &sources).await);
        });
        Some(process.call(outcome).await?.ok()?.ok()?.account.sums())
    }

    /// No call may be under way. Returns what the sources' accounts add up to.
    pub async fn drain(&self) -> Sums {
        let mut total = Sums::default();
        for (index, node) in self.nodes.iter().enumerate() {
            let Some((_, pipeline)) = node.running() else { continue };
            // A channel stays open for as long as someone holds one of its sources.
            let mut accounts = BTreeMap::new();
            for running in pipeline.sources() {
                let batcher = running.intake.batcher();
                accounts.insert(batcher.settings.source.clone(), batcher.account.clone());
            }
            self.drain_one(index).await;
            for (source, account) in accounts {
                let sums = account.sums();
                assert_eq!(sums.entered(), sums.accounted_for(), "{sums:?}");
                assert_eq!(sums.waiting, 0, "a drained collector has nothing waiting: {sums:?}");
                if source == AVRO_SOURCE {
                    assert_eq!(sums.accepted, node.acknowledged.load(Relaxed), "{sums:?}");
                }
                total.add(&sums);
            }
        }
        total
    }

    pub async fn drain_one(&self, node: usize) {
        if let Some((process, pipeline)) = self.nodes[node].running() {
            self.nodes[node].drained_ms.lock().push(self.world.now_ms());
            let watched = pipeline.clone();
            let drain = async move {
                let asked = tokio::time::Instant::now();
                while !pipeline.has_read_files_until(asked) {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                pipeline.drain().await;
                while !pipeline.tidy().await {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            };
            let ended = tokio::time::timeout(Duration::from_secs(600), process.call(drain)).await;
            assert!(ended.is_ok(), "the drain does not end: {}", serde_json::to_string(&watched.status()).unwrap());
            process.kill();
        }
    }

    /// Checks that each event is once under each root, or once for each among the rejects. Returns the files of each event.
    pub fn assert_exact(&self, roots: &[&str]) -> Vec<Vec<String>> {
        let sent = self.sent.lock();
        let mut places = vec![Vec::new(); sent.len()];
        for (path, file) in self.hdfs.lock().files.iter().filter(|(path, _)| is_data(path)) {
            assert!(file.lease.is_none() && !in_use(path), "{path} is left unfinished");
            assert_eq!(file.bytes.is_empty(), path.ends_with("_SUCCESS"), "{path}");
            for number in numbers(path, &file.bytes) {
                places[number].push(path.clone());
            }
        }
        assert_eq!(self.hdfs.lock().doubles.keys().next(), None, "two files are left with one path");
        for (id, upload) in &self.hdfs.lock().uploads {
            assert!(upload.parts.is_empty(), "parts are left in {id:?}: {upload:?}");
        }
        for platter in self.nodes.iter().map(|node| node.platter.lock()) {
            assert!(
                platter.paths().iter().all(|path| path.extension().is_none_or(|own| own != "spill")),
                "a spill file is left"
            );
        }
        for reject in self.rejects() {
            let number = number(reject.body.as_ref().unwrap().as_bytes());
            if reject.stage == RejectStage::Sink {
                places[number].push(format!("/{}/rejected", &reject.sink[..1]));
            } else {
                // An event that its source has stopped is kept once, for all of its channels.
                let selected = roots.iter().filter(|root| self.selection.selects(root, &sent[number]));
                places[number].extend(selected.map(|root| format!("{root}stopped")));
            }
        }
        for (root, (number, event)) in
            roots.iter().flat_map(|root| sent.iter().enumerate().map(move |event| (root, event)))
        {
            let copies = |number: usize| places[number].iter().filter(|path| path.starts_with(root)).count();
            let first_of_share = (event.batch..=number).find(|index| self.selection.selects(root, &sent[*index]));
            let whole_or_nothing = first_of_share.map_or(0, copies).min(1);
            let expected = match event.outcome {
                _ if !self.selection.selects(root, event) => 0,
                Outcome::Refused | Outcome::Unanswered => 0,
                Outcome::Acknowledged(_) if self.selection != Selection::SecondIsOptional || *root == "/x/" => 1,
                Outcome::Unknown if self.stops_events => copies(number).min(1),
                Outcome::Acknowledged(_) | Outcome::Unknown => whole_or_nothing,
            };
            assert_eq!(copies(number), expected, "event {number} under {root}: {event:?} is in {:?}", places[number]);
            let mut past_the_source = places[number].iter().filter(|path| !path.ends_with("/stopped"));
            assert!(
                past_the_source.all(|path| path.ends_with("/rejected") == event.key.contains("..")),
                "{event:?} is in {:?}",
                places[number]
            );
        }
        places
    }

    /// The lines of all reject files, on the collectors' disks and in the store.
    pub fn rejects(&self) -> Vec<RejectLine> {
        let mut texts = Vec::new();
        for platter in self.nodes.iter().map(|node| node.platter.lock()) {
            let is_of_rejects = |path: &&PathBuf| RejectFile::ALL.iter().any(|file| path.ends_with(file.name()));
            let paths = platter.paths();
            let files = paths.iter().filter(is_of_rejects).filter_map(|path| platter.file(path));
            texts.extend(files.map(|file| file.lock().now.clone()));
        }
        for (path, file) in &self.hdfs.lock().files {
            if path.starts_with(SHIPPED) && !path.contains(".taken") && !path.contains("/.millpond/") {
                assert!(file.lease.is_none() && !in_use(path), "{path} is left unfinished");
                texts.push(file.bytes.to_vec());
            }
        }
        let lines = texts.iter().flat_map(|text| serde_json::Deserializer::from_slice(text).into_iter());
        lines.map(|line| line.expect("a whole line")).collect()
    }

    /// The numbers of the events in its files.
    pub fn stored_under(&self, root: &str) -> BTreeSet<usize> {
        let hdfs = self.hdfs.lock();
        let files = hdfs.files.iter().filter(|(path, _)| path.starts_with(root) && is_data(path));
        files.flat_map(|(path, file)| numbers(path, &file.bytes)).collect()
    }

    /// Holds each collector to its own word. `period` gives the directory of an event and the end of its period.
    pub fn assert_no_early_marker(
        &self,
        root: &str,
        delay_ms: i64,
        diverts: bool,
        period: impl Fn(&Sent) -> (String, i64),
    ) {
        let stored = self.stored_under(root);
        let hdfs = self.hdfs.lock();
        let may_be_late = |event: &Sent, end: i64| {
            let Outcome::Acknowledged(at) = event.outcome else { return event.outcome == Outcome::Unknown };
            let was_ready = event.ready.iter().any(|(path, ready)| path.contains(root) && *ready >= Some(end));
            let may_be_retried = self.stops_events && event.key != "p";
            at >= end + delay_ms && was_ready || event.was_unknown_to_the_fleet(root) || may_be_retried
        };
        let sent = self.sent.lock();
        let has_late_events =
            |dir: &str| sent.iter().any(|event| period(event).0 == dir && may_be_late(event, period(event).1));
        let mut finished = BTreeMap::new();
        for (dir, (_, content)) in hdfs.marked.iter().filter(|(dir, _)| dir.starts_with(root)) {
            let done = content.iter().filter(|(path, _)| !in_use(path));
            finished.insert(dir, done.flat_map(|(path, bytes)| numbers(path, bytes)).collect::<Vec<_>>());
            // A file of late events gets a dot, unless its in-use prefix hides it already, as that of Parquet does.
            let is_of_late_events = |name: &str| name.starts_with('.') || name.starts_with('_') && has_late_events(dir);
            assert!(
                content.keys().all(|path| !in_use(path) || !diverts && is_of_late_events(split_path(path).1)),
                "{dir} was marked with a file in use"
            );
            assert!(!diverts || hdfs.content_of(dir) == *content, "{dir} changed after its marker");
        }
        for (number, event) in sent.iter().enumerate() {
            let (dir, end) = period(event);
            let (Outcome::Acknowledged(_), Some((marked_at, _))) = (event.outcome, hdfs.marked.get(&dir)) else {
                continue;
            };
            assert!(*marked_at >= end, "{dir} was marked before its end");
            assert!(
                may_be_late(event, end) || !stored.contains(&number) || finished[&dir].contains(&number),
                "{dir} was marked without event {number}: {event:?}"
            );
        }
    }
}

pub fn in_use(path: &str) -> bool {
    path.ends_with(".tmp") || split_path(path).1.starts_with('.')
}

fn is_data(path: &str) -> bool {
    !path.contains("/.millpond/")
        && !path.ends_with("/_manifest.json")
        && !path.starts_with(SHIPPED)
        && !is_left_of_a_merge(path)
}

/// A collector that is frozen in a merge, and killed when it wakes, can leave these behind. No reader sees them.
pub fn is_left_of_a_merge(path: &str) -> bool {
    path.contains("/.millpond-merge-")
}

fn number(body: &[u8]) -> usize {
    String::from_utf8_lossy(body)
        .trim_start_matches(r#"{"n":""#)
        .trim_end_matches(r#"","_rest":null}"#)
        .parse()
        .expect("a whole event")
}

pub fn numbers(path: &str, bytes: &[u8]) -> Vec<usize> {
    let mut numbers = Vec::new();
    let reading = read(path, bytes, &mut |item| {
        numbers.push(number(&item.text()));
        Ok(())
    });
    assert!(
        reading.stopped.is_none() && reading.undecoded.is_none() && reading.trailer.is_empty(),
        "{path} is not valid: {reading:?}"
    );
    numbers
}
