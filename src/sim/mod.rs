//! The real pipeline on a fake clock, disk and store, in one thread. A seed decides everything.

mod billing;
mod breakages;
pub mod broker;
mod chaos;
mod cluster;
pub mod disk;
mod early;
mod judge;
mod kafka;
mod logrotate;
mod logs;
mod manifests;
mod merging;
mod network;
mod objects;
mod order;
mod partitions;
mod reject_counts;
mod rejects;
mod retention;
mod rotations;
mod sending;
mod spilling;
mod store;
mod story;
mod tmpfs;
mod troubles;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU32};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::base::env::{Command, Machine, RunError};
use crate::table::metastore;
use breakages::Breakage;

type OnAction = Arc<dyn Fn(&World, &str, Option<&Command>) + Send + Sync>;

pub struct World {
    seed: u64,
    pub random: Mutex<fastrand::Rng>,
    start: (i64, Instant),
    /// Of every step so far.
    trace: Mutex<DefaultHasher>,
    verbose: bool,
    /// In thousandths, for each step.
    pub fault_rate: AtomicU32,
    /// Each command that succeeded.
    commands: Mutex<Vec<Command>>,
    /// The table of each directory that the metastore has.
    partitions: Mutex<BTreeMap<String, String>>,
    /// Tables that the metastore lacks.
    missing_table: Mutex<Option<&'static str>>,
    /// Is shown each action as it begins, with the directory.
    on_action: Mutex<Option<OnAction>>,
    command_time: Mutex<Duration>,
    violation: Mutex<Option<String>>,
    breakage: Mutex<Option<Breakage>>,
    pub broker: Mutex<broker::Broker>,
}

/// Runs a test on a clock that jumps ahead whenever every task waits.
pub fn simulate<T>(seed: u64, start_ms: i64, test: impl AsyncFnOnce(Arc<World>) -> T) -> (T, u64) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let verbose = std::env::var_os("TRACE").is_some();
    if verbose {
        crate::base::log::start(crate::base::log::Format::Text, tracing::level_filters::LevelFilter::DEBUG);
    }
    runtime.block_on(async {
        let random = Mutex::new(fastrand::Rng::with_seed(seed));
        let world = Arc::new(World {
            seed,
            random,
            start: (start_ms, Instant::now()),
            trace: Mutex::default(),
            verbose,
            fault_rate: 0.into(),
            commands: Mutex::default(),
            partitions: Mutex::default(),
            missing_table: Mutex::default(),
            on_action: Mutex::default(),
            command_time: Mutex::default(),
            violation: Mutex::default(),
            breakage: Mutex::default(),
            broker: Mutex::default(),
        });
        let result = test(world.clone()).await;
        world.broker.lock().forget_members();
        assert_eq!(*world.violation.lock(), None);
        (result, world.trace.lock().finish())
    })
}

impl World {
    pub fn now_ms(&self) -> i64 {
        self.start.0 + self.start.1.elapsed().as_millis() as i64
    }

    pub fn below(&self, bound: usize) -> usize {
        self.random.lock().usize(..bound)
    }

    pub fn one_in(&self, cases: usize) -> bool {
        self.below(cases) == 0
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub async fn pause(&self, most_ms: usize) {
        sleep(Duration::from_millis(self.below(most_ms + 1) as u64)).await;
    }

    fn has(&self, breakage: Breakage) -> bool {
        *self.breakage.lock() == Some(breakage)
    }

    fn fault(&self) -> bool {
        self.below(1000) < self.fault_rate.load(Relaxed) as usize
    }

    fn note(&self, step: impl Hash + std::fmt::Debug) {
        (self.now_ms(), &step).hash(&mut *self.trace.lock());
        if self.verbose {
            eprintln!("{:>9} {step:?}", self.now_ms() - self.start.0);
        }
    }

    fn action_begins(&self, directory: &str, command: Option<&Command>) {
        if let Some(check) = self.on_action.lock().clone() {
            check(self, directory, command);
        }
    }

    fn violate(&self, what: String) {
        self.note(("VIOLATION", &what));
        self.violation.lock().get_or_insert(what);
    }

    pub async fn until(&self, what: &str, condition: impl Fn() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(1800);
        while !condition() {
            assert!(Instant::now() < deadline, "waited in vain for {what}; {:?}", self.violation.lock());
            sleep(Duration::from_millis(250)).await;
        }
    }
}

/// One run of a collector. Once it is dead its tasks stop, and its calls do nothing.
pub struct Process {
    world: Arc<World>,
    dead: CancellationToken,
    /// How far the machine's clock is ahead.
    skew_ms: Arc<AtomicI64>,
    /// It dies at the step with this number.
    fuse: AtomicI64,
    /// If it is set, the fuse freezes the process for this long, and does not kill it.
    freezes_for: Mutex<Option<Duration>>,
    /// It is cancelled except while the process is frozen.
    awake: Arc<Mutex<CancellationToken>>,
}

impl Process {
    pub fn new(world: &Arc<World>, skew_ms: Arc<AtomicI64>) -> Arc<Self> {
        let awake = CancellationToken::new();
        awake.cancel();
        Arc::new(Self {
            world: world.clone(),
            dead: CancellationToken::new(),
            skew_ms,
            fuse: i64::MAX.into(),
            freezes_for: Mutex::default(),
            awake: Arc::new(awake.into()),
        })
    }

    pub fn kill(&self) {
        if self.alive() {
            self.world.note("killed");
            self.dead.cancel();
        }
    }

    pub fn kafka(self: Arc<Self>) -> Arc<dyn crate::net::kafka::Kafka> {
        Arc::new(broker::Client(self))
    }

    pub fn die_after(&self, steps: i64) {
        self.fuse.store(steps, Relaxed);
    }

    /// As SIGSTOP does. The call to the store that it is about to make takes effect when it wakes.
    pub fn freeze_after(&self, steps: i64, time: Duration) {
        *self.freezes_for.lock() = Some(time);
        self.fuse.store(steps, Relaxed);
    }

    pub fn wake(&self) {
        self.awake.lock().cancel();
    }

    fn alive(&self) -> bool {
        !self.dead.is_cancelled()
    }

    /// Called before each effect on the world. False if the process did not live to have it.
    fn step(&self) -> bool {
        if self.fuse.fetch_sub(1, Relaxed) <= 0 {
            match self.freezes_for.lock().take() {
                Some(time) => {
                    self.world.note(("frozen", time));
                    self.fuse.store(i64::MAX, Relaxed);
                    let awake = CancellationToken::new();
                    *self.awake.lock() = awake.clone();
                    tokio::spawn(sleep(time).map(move |()| awake.cancel()));
                }
                None => self.kill(),
            }
        }
        self.alive()
    }

    /// `None` if the process died first.
    async fn call<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> Option<T> {
        let (done, result) = tokio::sync::oneshot::channel();
        let dead = self.dead.clone();
        self.spawn(Box::pin(async move { drop(done.send(Some(work.await).filter(|_| !dead.is_cancelled()))) }));
        result.await.ok().flatten()
    }
}

impl Machine for Process {
    fn now_ms(&self) -> i64 {
        self.world.now_ms() + self.skew_ms.load(Relaxed)
    }

    fn random(&self) -> u64 {
        self.world.random.lock().u64(..)
    }

    fn cpu_time(&self) -> Duration {
        Duration::ZERO
    }

    fn spawn(&self, mut task: BoxFuture<'static, ()>) {
        let awake = self.awake.clone();
        let mut waking = None;
        let task = std::future::poll_fn(move |context| {
            while let Some(awake) = Some(awake.lock().clone()).filter(|awake| !awake.is_cancelled()) {
                std::task::ready!(waking.insert(Box::pin(awake.cancelled_owned())).poll_unpin(context));
            }
            task.poll_unpin(context)
        });
        let world = self.world.clone();
        let dead = self.dead.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = dead.cancelled() => {}
                result = AssertUnwindSafe(task).catch_unwind() => if result.is_err() { world.violate("a task panicked".to_owned()) },
            }
        });
    }

    fn offload(&self, work: Box<dyn FnOnce() + Send>) {
        let world = self.world.clone();
        self.spawn(Box::pin(async move {
            world.pause(if world.fault() { 300 } else { 3 }).await;
            work();
        }));
    }

    fn run(&self, command: Command) -> BoxFuture<'static, Result<(), RunError>> {
        let world = self.world.clone();
        world.action_begins(
            command.words[1].trim_start_matches("hdfs://nn:8020").trim_start_matches(objects::BUCKET),
            Some(&command),
        );
        Box::pin(async move {
            world.pause(if world.fault() { 600_000 } else { 500 }).await;
            let time = *world.command_time.lock();
            sleep(time).await;
            if world.fault() {
                return Err(std::io::Error::other("it failed").into());
            }
            world.note(("command", &command.words, &command.variables));
            world.commands.lock().push(command);
            Ok(())
        })
    }

    fn halt(&self, _: &str) {
        self.kill();
    }
}

impl metastore::Catalog for Process {
    fn add_partition(&self, partition: metastore::Partition) -> BoxFuture<'static, Result<(), metastore::Error>> {
        let world = self.world.clone();
        world.action_begins(&partition.directory, None);
        Box::pin(async move {
            world.pause(50).await;
            if world.fault() || *world.missing_table.lock() == Some(&partition.table) {
                return Err(metastore::Error::NoTable(partition.table));
            }
            world.partitions.lock().insert(partition.directory, partition.table);
            Ok(())
        })
    }

    fn refresh_partition(&self, _: metastore::Partition) -> BoxFuture<'static, Result<(), metastore::Error>> {
        Box::pin(async { Ok(()) })
    }

    fn drop_partition(&self, partition: metastore::Partition) -> BoxFuture<'static, Result<(), metastore::Error>> {
        let world = self.world.clone();
        Box::pin(async move {
            world.pause(50).await;
            if world.fault() || *world.missing_table.lock() == Some(&partition.table) {
                return Err(metastore::Error::Refused("it is busy".to_owned()));
            }
            world.partitions.lock().remove(&partition.directory);
            Ok(())
        })
    }

    fn add_columns(
        &self,
        _: metastore::Settings,
        _: String,
        _: metastore::Addition,
    ) -> BoxFuture<'static, Result<(), metastore::Error>> {
        Box::pin(async { Err(metastore::Error::Refused("its tables never change".to_owned())) })
    }

    fn describe(
        &self,
        _: metastore::Settings,
        _: String,
    ) -> BoxFuture<'static, Result<metastore::Description, metastore::Error>> {
        let world = self.world.clone();
        Box::pin(async move {
            world.pause(50).await;
            if world.fault() {
                Err(metastore::Error::Refused("it is busy".to_owned()))
            } else {
                let columns = vec![metastore::Column { name: "n".to_owned(), r#type: "string".to_owned() }];
                Ok(metastore::Description {
                    major_version: 4,
                    table: Some(metastore::Layout { columns, keys: Vec::new() }),
                })
            }
        })
    }
}
