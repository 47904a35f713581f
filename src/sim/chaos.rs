//! Random configurations under random faults. `SEEDS=n` runs more, `SEED=n` replays one, and `TRACE=1` shows its steps.
//! `STORE=hdfs` or `STORE=s3` keeps to one store.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::sleep;

use super::cluster::{Cluster, Node, Outcome, SHIPPED, Selection, Sent};
use super::objects::BUCKET;
use super::{Breakage, World, judge, kafka, manifests, simulate};
use crate::base::limits::Sizes;
use crate::journal::rejects::RejectFile;
use crate::partition::counts::Published;
use crate::testing::{ms, seeds};

const PERIOD_MS: i64 = 10_000;
const DELAY_MS: i64 = 3000;
const QUIET_MS: i64 = 3000;
const MAX_DELAY_MS: i64 = 20_000;
const HDFS: &str = "hdfs://nn";

/// Where the events come from.
#[derive(Clone, Copy, PartialEq)]
pub enum Feed {
    Senders,
    Kafka,
    Both,
}

/// What stays the same through reloads.
struct Plan {
    feed: Feed,
    durable: bool,
    /// One for each channel. A sink's name begins with the same letter.
    roots: &'static [&'static str],
    marks: bool,
    /// With a manifest, senders and a table.
    bills: bool,
    /// Only directories are forbidden now and then.
    calm: bool,
    diverts: bool,
    merges: bool,
    /// Some configurations reject events in a script.
    stops_events: bool,
    /// Some also match events with no channel. A disk that fails would drop those by design, so none fails.
    leaves_events_unmatched: bool,
    /// Most configurations have a `rejects.path`.
    ships_rejects: bool,
    selection: Selection,
    format: &'static str,
    store: &'static str,
}

impl Plan {
    /// A journal that the other collectors have never heard of cannot hold their markers back. One that a restart takes
    /// from its Kafka source cannot settle its pending records.
    fn keeps_journals(&self) -> bool {
        self.marks || self.feed != Feed::Senders
    }

    /// Each generation has channels of its own, and the last of them is fed.
    fn text(&self, world: &World, generations: &[usize]) -> String {
        let mut text = String::new();
        let mut channels = Vec::new();
        let mut sinks = Vec::new();
        let mut groups = Vec::new();
        let mut add = |prefix: String, settings: String| {
            for setting in settings.split(' ') {
                writeln!(text, "a.{prefix}.{}", setting.replace('+', " ")).unwrap();
            }
        };
        for (generation, root) in
            generations.iter().flat_map(|generation| self.roots.iter().map(move |root| (generation, root)))
        {
            let channel = format!("{}{generation}", &root[1..2]);
            let moves = !self.keeps_journals() && world.one_in(4);
            let kind = match (self.durable, moves) {
                (false, false) => "memory".to_owned(),
                (true, false) => format!("file dataDirs=/{channel}"),
                (_, true) => format!("file dataDirs=/{channel}-moved"),
            };
            add(
                format!("channels.{channel}"),
                format!(
                    "type={kind} keep-alive=1 capacity={} maxJournalBytes={}",
                    world.pick(&[20, 9999]),
                    // Rejects that nobody takes away would fill a small journal for good.
                    world.pick(&[if self.stops_events { 1 << 30 } else { 60_000 }, 1 << 30])
                ),
            );
            if self.ships_rejects && !world.one_in(5) {
                let path = format!("{}{SHIPPED}%Y%m%d%H%M", self.store);
                add(format!("channels.{channel}"), format!("rejects.path={path} rejects.rollInterval=1"));
            }
            let sink_count = world.pick(&[1, 1, 2]);
            if sink_count == 2 && world.one_in(2) {
                let processor = world.pick(&["failover", "failover", "load_balance"]);
                add(format!("sinkgroups.{channel}"), format!("sinks={channel}0+{channel}1 processor.type={processor}"));
                groups.push(channel.clone());
            }
            for sink in (0..sink_count).map(|index| format!("{channel}{index}")) {
                let [interval, count, idle, open] =
                    [[0, 2, 30], [0, 0, 7], [0, 0, 3], [3, 99, 99]].map(|choices| world.pick(&choices));
                let mut settings = format!(
                    "type=hdfs channel={channel} hdfs.path={}{root}%{{k}}/ds=%Y%m%d%H%M%S hdfs.round=true hdfs.roundValue=10 hdfs.rollSize=0 \
                     hdfs.rollInterval={interval} hdfs.rollCount={count} hdfs.idleTimeout={idle} hdfs.maxOpenFiles={open} hdfs.callTimeout=5000 {} \
                     partition.delay=3 partition.quiet=3 partition.maxDelay=20 partition.lateRollInterval=4",
                    self.store, self.format
                );
                settings += if self.marks { " partition.marker=_SUCCESS partition.command=hook" } else { "" };
                settings += if self.marks && self.stops_events { " partition.maxRejects=5" } else { "" };
                if self.merges {
                    let size = ["1k", "4k", "1g"][(world.seed / 11 % 3) as usize];
                    write!(settings, " partition.merge=true partition.mergeSize={size}").unwrap();
                }
                if self.bills {
                    write!(settings, " {} partition.commandsAtOnce=2", manifests::SETTINGS).unwrap();
                }
                settings += &if self.diverts {
                    format!(" partition.late=divert partition.latePath={root}late/%{{k}}")
                } else {
                    String::new()
                };
                add(format!("sinks.{sink}"), settings);
                sinks.push(sink);
            }
            channels.push(channel);
        }
        let fed = &channels[channels.len() - self.roots.len()..];
        let selector = match (self.selection, fed) {
            (Selection::SecondIsOptional, [_, second]) => format!("optional={second}"),
            (Selection::ByKey, [first, second]) => {
                format!("type=multiplexing header=k mapping.p={first} mapping.q={first}+{second} default={second}")
            }
            _ => "type=replicating".to_owned(),
        };
        let sources = match self.feed {
            Feed::Senders => "r",
            Feed::Kafka => "q",
            Feed::Both => "q r",
        };
        for source in sources.split(' ') {
            let own = match source {
                "r" => "type=avro bind=x port=1".to_owned(),
                _ => format!(
                    "{} batchSize={} batchDurationMillis={}",
                    kafka::SOURCE,
                    world.pick(&[1, 1000]),
                    world.pick(&[100, 1000])
                ),
            };
            add(format!("sources.{source}"), format!("{own} channels={}", fed.join("+")));
            if self.stops_events && world.one_in(3) {
                let script = "interceptors=i interceptors.i.type=script interceptors.i.file=rejects_q.rhai";
                add(format!("sources.{source}"), script.to_owned());
            }
            if self.leaves_events_unmatched && world.one_in(4) {
                let of_p = if self.selection == Selection::ByKey { fed[0].clone() } else { fed.join("+") };
                add(format!("sources.{source}.selector"), format!("type=multiplexing header=k mapping.p={of_p}"));
            } else {
                add(format!("sources.{source}.selector"), selector.clone());
            }
        }
        let [channels, sinks, groups] = [&channels, &sinks, &groups].map(|names| names.join(" "));
        format!("{text}a.sources={sources}\na.channels={channels}\na.sinks={sinks}\na.sinkgroups={groups}")
    }
}

fn period(root: &str, event: &Sent) -> (String, i64) {
    let start = event.time_ms / PERIOD_MS * PERIOD_MS;
    (
        format!(
            "{root}{}/ds={}",
            event.key,
            chrono::DateTime::from_timestamp_millis(start).unwrap().format("%Y%m%d%H%M%S")
        ),
        start + PERIOD_MS,
    )
}

async fn sender(cluster: &Cluster, is_producer: bool, until_ms: i64) {
    let world = &cluster.world;
    let behind_ms = world.pick(&[0, 0, 2000, 15_000]);
    let host = world.pick(&["web1", "web2", "web3"]);
    let resends = !world.one_in(4);
    let mut unacknowledged = None;
    while world.now_ms() < until_ms {
        let event = |_| {
            (
                world.now_ms() - behind_ms - if world.one_in(40) { 40_000 } else { 0 },
                if world.one_in(30) { "../x" } else { world.pick(&["p", "p", "q"]) },
            )
        };
        let events: Vec<_> = unacknowledged.take().unwrap_or_else(|| (0..1 + world.below(12)).map(event).collect());
        if is_producer {
            let partition = world.below(world.broker.lock().logs.len());
            for (time_ms, key) in events.iter() {
                cluster.produce(partition, *time_ms, key);
            }
            world
                .broker
                .lock()
                .logs
                .values_mut()
                .nth(partition)
                .unwrap()
                .records
                .extend(world.one_in(5).then_some(None));
        } else if !cluster.send_from(host, resends, world.below(cluster.nodes.len()), &events).await && resends {
            unacknowledged = Some(events);
        }
        world.pause(world.pick(&[5, 500, 2000])).await;
    }
}

/// It is away at first. Then it sends its backlog in order and without a pause, or produces all of it at once.
async fn returning_sender(cluster: &Cluster, is_producer: bool, until_ms: i64) {
    let world = &cluster.world;
    let mut time_ms = world.now_ms() - world.pick(&[5000, 25_000]);
    world.pause(15_000).await;
    let node = world.below(cluster.nodes.len());
    while world.now_ms() < until_ms && time_ms < world.now_ms() {
        if is_producer {
            let partitions = world.broker.lock().logs.len();
            cluster.produce(world.below(partitions), time_ms, "p");
        } else {
            cluster.send_from("web4", true, node, &[(time_ms, "p")]).await;
            world.pause(1000).await;
        }
        time_ms += 1000;
    }
}

/// As an operator does with `millpond mark --accept-rejects`, until no marker waits for rejects.
async fn accept_rejects(cluster: &Cluster, text: &str) {
    let agent = cluster.load(text);
    let (process, pipeline) = cluster.nodes[0].running().unwrap();
    for _ in 0..3 {
        for sink in &agent.sinks {
            let settings = sink.partition().unwrap();
            let state_dir = &settings.marking.as_ref().unwrap().state_dir;
            let channel = pipeline.channels().into_iter().find(|channel| channel.name == sink.channel).unwrap();
            let directories = channel.partitions().periods(&settings.path()).directories.clone();
            for (name, directory) in directories.into_iter().filter(|(_, directory)| directory.hold.is_some()) {
                let file = Published::accepting_rejects_of(&name).to_file(state_dir, directory.period.end, "mark");
                let store = pipeline.pool.services.stores.get(&settings.store);
                process.call(async move { store.publish(&file.path, file.json).await }).await.unwrap().unwrap();
            }
        }
        sleep(Duration::from_secs(20)).await;
    }
}

/// Crashes, stops, reloads and restarts one collector, and spoils its disk and clock.
async fn operator(cluster: &Cluster, plan: &Plan, index: usize, until_ms: i64) {
    let world = &cluster.world;
    let node = &cluster.nodes[index];
    let text = || plan.text(world, &[if plan.keeps_journals() { 0 } else { world.below(2) }]);
    let fuse = || world.pick(&[10, 60, 400, 100_000]).min(world.below(100_000)) as i64 * world.below(100) as i64 / 50;
    while world.now_ms() < until_ms && !plan.calm {
        world.pause(3000).await;
        let Some((process, pipeline)) = node.running() else {
            if (plan.durable || plan.feed == Feed::Kafka) && world.one_in(2) {
                node.platter.lock().lose_power(world);
                cluster.lose_reply_marks(index);
            } else if world.one_in(4) {
                cluster.restore_old_reply_marks(index).await;
            }
            let name = RejectFile::Rejects.name();
            let paths = node.platter.lock().paths();
            let rejects = paths.into_iter().find(|path| path.ends_with(name) && !path.starts_with("/kept"));
            if let Some(path) = rejects.filter(|_| world.one_in(2)) {
                let start = node.started_ms.lock().len();
                node.platter.lock().rename(&path, format!("/kept/{start}/{name}").as_ref());
            }
            cluster.start(index, &text(), fuse()).await;
            continue;
        };
        match world.below(if plan.stops_events || plan.ships_rejects { 15 } else { 12 }) {
            0 if plan.merges && world.one_in(2) => {
                process.freeze_after(world.below(300) as i64, Duration::from_secs(world.pick(&[2, 11, 13, 20])));
            }
            0 | 1 => process.fuse.store(fuse(), Relaxed),
            2 => node.kill(),
            3 => node.terminate().await,
            4 | 5 => _ = cluster.configure(index, &text()).await,
            6 => node.platter.lock().full = !plan.leaves_events_unmatched,
            10 if world.one_in(3) => cluster.lose_reply_marks(index),
            // The memory fills up at some write, which may be the one that keeps a batch.
            10 => node.memory.lock().full_after = Some(world.below(12)),
            8 | 12.. => {
                // Whether the events come straight back or not, they must still be there once.
                let channels = pipeline.channels();
                let channel = channels[world.below(channels.len())].name.clone();
                if world.one_in(2) {
                    process.fuse.store(world.below(world.pick(&[30, 100])) as i64, Relaxed);
                }
                let ended = tokio::time::timeout(Duration::from_secs(600), cluster.retry(index, &channel)).await;
                assert!(ended.is_ok(), "a retry does not end");
            }
            9 if plan.feed != Feed::Senders => {
                node.platter.lock().full = false;
                cluster.drain_one(index).await;
            }
            7 => node.skew_ms.store(world.pick(&[0, 0, -3_600_000, -5000, 5000, 3_600_000]), Relaxed),
            _ => {
                node.platter.lock().full = false;
                node.memory.lock().full_after = None;
                process.call(async move { pipeline.tidy().await }).await;
            }
        }
    }
}

async fn weather(cluster: &Cluster, plan: &Plan, until_ms: i64) {
    let world = &cluster.world;
    while world.now_ms() < until_ms {
        world
            .fault_rate
            .store(if plan.calm || plan.leaves_events_unmatched { 0 } else { world.pick(&[0, 5, 30, 150]) }, Relaxed);
        let down = !plan.calm && world.one_in(6);
        let forbidden = world.one_in(4).then_some("/q");
        world.note(("weather", down, forbidden));
        cluster.hdfs.lock().down = down;
        cluster.hdfs.lock().forbidden = forbidden;
        if !plan.calm && world.one_in(10) {
            world.note("a lifecycle rule drops all uploads");
            cluster.hdfs.lock().uploads.clear();
        }
        if !plan.calm && world.one_in(5) {
            cluster.hdfs.lock().lose_power(world);
        }
        if plan.feed != Feed::Senders {
            let mut broker = world.broker.lock();
            broker.down = !plan.calm && world.one_in(8);
            for log in broker.logs.values_mut() {
                log.has_no_leader = !plan.calm && world.one_in(12);
            }
            match world.below(8) {
                0..3 => broker.expel_one(world),
                3 => broker.add_partition("t"),
                4 => broker.logs.values_mut().for_each(|log| log.elect_leader()),
                _ => {}
            }
        }
        world.pause(8000).await;
    }
    world.broker.lock().down = false;
    for log in world.broker.lock().logs.values_mut() {
        log.has_no_leader = false;
    }
    world.fault_rate.store(0, Relaxed);
    cluster.hdfs.lock().down = false;
    cluster.hdfs.lock().forbidden = None;
}

/// Returns how many events were acknowledged.
async fn run(world: Arc<World>, feed: Feed, stores: &[&'static str]) -> usize {
    let formats = [
        "hdfs.fileType=DataStream",
        "hdfs.fileType=DataStream",
        "hdfs.writeFormat=Text",
        "hdfs.codeC=snappy",
        "hdfs.fileType=DataStream serializer=avro_event",
        "hdfs.fileType=CompressedStream hdfs.codeC=gzip",
        "hdfs.fileType=CompressedStream hdfs.codeC=lzop",
        "hdfs.fileType=Parquet parquet.input=delimited parquet.schemaRefresh=5 hdfs.codeC=none",
        "hdfs.fileType=Parquet parquet.input=delimited parquet.schema=n+string",
    ];
    let marks = world.one_in(3);
    let bills = marks && !world.one_in(3);
    let roots = world.pick(&[&["/x/"][..], &["/x/"], &["/x/", "/y/"]]);
    let selections = [Selection::All, Selection::SecondIsOptional, Selection::ByKey];
    let feed = if feed == Feed::Kafka && world.one_in(2) { Feed::Both } else { feed };
    for _ in 0..world.pick(&[1, 3]) {
        world.broker.lock().add_partition("t");
    }
    let durable = world.one_in(2);
    let selection = if roots.len() > 1 { world.pick(&selections) } else { Selection::All };
    let stops_events = selection != Selection::SecondIsOptional && world.seed % 5 < 2;
    let plan = Plan {
        durable,
        feed,
        roots,
        selection,
        stops_events,
        leaves_events_unmatched: stops_events && world.seed % 15 < 2,
        ships_rejects: world.seed % 7 < 2,
        marks,
        bills,
        calm: bills && world.one_in(3),
        diverts: world.one_in(2),
        merges: marks && world.seed % 11 < 6,
        format: world.pick(&formats),
        store: world.pick(stores),
    };
    let short_of_memory = world.one_in(3);
    let sizes = Sizes {
        connections: 0,
        segment: world.pick(&[300, 4096]),
        ledger: 16 << 10,
        records_in_memory: world.pick(&[0, 8192]),
        large_record: world.pick(&[300, 8 << 20, 8 << 20]),
        window: [1, 200, 512 << 10][(world.seed / 4 % 3) as usize],
        store_budget: if short_of_memory { 400 } else { 1 << 20 },
        file_buffers: if short_of_memory { 0 } else { 48 << 20 },
        writing: 96 << 20,
        writing_streamable: 32 << 20,
        writing_ahead: [0, 100, 1 << 20][(world.seed / 12 % 3) as usize],
        all_files: 0,
        open_files: world.pick(&[8, 64]),
        streamed_files: 0,
        part: world.pick(&[50, 4096]),
        row_group: world.pick(&[50, 4096]),
    };
    let sizes = match world.seed % 4 {
        // Crowded: most files are written in runs, or only at their close.
        1 => Sizes { all_files: 2 * sizes.open_files, open_files: sizes.open_files / 2, streamed_files: 1, ..sizes },
        _ => Sizes { all_files: sizes.open_files, streamed_files: sizes.open_files, ..sizes },
    };
    let cluster = Cluster {
        sizes: sizes.into(),
        selection: plan.selection,
        stops_events: plan.stops_events,
        appends: world.one_in(3),
        ..Cluster::new(world.clone(), world.pick(&[1, 1, 2, 3]))
    };
    cluster.hdfs.lock().erasure_coded = world.one_in(6);
    cluster.hdfs.lock().truncates = world.one_in(4);
    cluster.hdfs.lock().spreads = world.one_in(4);
    if bills {
        manifests::watch_actions(&cluster);
    }
    let nodes = 0..cluster.nodes.len();
    join_all(nodes.clone().map(async |node| cluster.start(node, &plan.text(&world, &[0]), i64::MAX).await)).await;
    sleep(Duration::from_secs(1)).await;

    let until_ms = world.now_ms() + world.pick(&[8000, 20_000, 45_000]);
    let operators = join_all(nodes.clone().map(|node| operator(&cluster, &plan, node, until_ms)));
    futures::join!(
        operators,
        join_all((0..1 + world.below(3)).map(|index| sender(
            &cluster,
            feed == Feed::Kafka || feed == Feed::Both && index == 0,
            until_ms
        ))),
        weather(&cluster, &plan, until_ms),
        async {
            if marks && world.seed % 2 == 1 {
                returning_sender(&cluster, feed == Feed::Kafka, until_ms).await;
            }
        }
    );

    // Everything is repaired. A collector that lives must find its way back without a restart.
    for (index, node) in cluster.nodes.iter().enumerate() {
        node.platter.lock().full = false;
        node.skew_ms.store(0, Relaxed);
        node.running().inspect(|(process, _)| process.fuse.store(i64::MAX, Relaxed));
        let text = plan.text(&world, if plan.keeps_journals() { &[0] } else { &[0, 1] });
        // Rejects that fill a journal stop its Kafka source until a person raises the limit.
        let text = text.replace("maxJournalBytes=60000", "maxJournalBytes=1073741824");
        if !cluster.configure(index, &text).await {
            cluster.start(index, &text, i64::MAX).await;
        }
    }
    world.until("the group to read everything", || world.broker.lock().is_read()).await;
    sleep(Duration::from_secs(75)).await;
    let acknowledged: Vec<_> =
        cluster.sent.lock().iter().filter(|event| matches!(event.outcome, Outcome::Acknowledged(_))).cloned().collect();
    if marks && stops_events {
        accept_rejects(&cluster, &plan.text(&world, &[0])).await;
    }
    if marks {
        let dirs: Vec<_> = plan
            .roots
            .iter()
            .flat_map(|root| acknowledged.iter().map(|event| period(root, event).0))
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .collect();
        let announced = |dir: &String| {
            cluster.hdfs.lock().marked.contains_key(dir)
                && world.commands.lock().iter().any(|command| command.words[1].ends_with(dir))
        };
        let is_done = || dirs.iter().all(|dir| announced(dir) || cluster.hdfs.lock().content_of(dir).is_empty());
        // A directory that waits for a doubtful file shows its rejects only after ten minutes.
        for _ in 0..15 {
            if stops_events && !is_done() {
                accept_rejects(&cluster, &plan.text(&world, &[0])).await;
            }
        }
        world.until("every marker and command", is_done).await;
    }
    if bills {
        let is_settled = |node: &Node| {
            node.running()
                .unwrap()
                .1
                .status()
                .partitions
                .iter()
                .all(|view| view.unannounced == 0 && view.held_directories == 0)
        };
        world.until("every action", || cluster.hdfs.lock().pending == 0 && cluster.nodes.iter().all(is_settled)).await;
        // Files of late events roll within seconds, and the last word about them takes a few rounds.
        sleep(Duration::from_secs(10)).await;
        manifests::assert_final(&cluster);
        if plan.calm {
            manifests::assert_once(&cluster);
        }
    }
    cluster.drain().await;
    cluster.assert_exact(plan.roots);
    if bills && !plan.diverts {
        manifests::assert_rejects_are_counted(&cluster);
    }
    for root in plan.roots {
        cluster.assert_no_early_marker(root, DELAY_MS, plan.diverts, |event| period(root, event));
        let rules = judge::Rules {
            root,
            period: PERIOD_MS,
            delay: DELAY_MS,
            quiet: QUIET_MS,
            max_delay: MAX_DELAY_MS,
            names_senders: bills,
            diverts: plan.diverts,
        };
        judge::assert_no_sign_was_missed(&cluster, &rules, |event| period(root, event).0);
    }
    acknowledged.len()
}

/// Returns how many events were acknowledged, and a hash of every step.
pub fn run_seed(seed: u64, feed: Feed, breakage: Option<Breakage>) -> (usize, u64) {
    simulate(seed, ms("2024-03-05T07:08:00Z"), async |world| {
        *world.breakage.lock() = breakage;
        match std::env::var("STORE").as_deref() {
            Ok("hdfs") => run(world, feed, &[HDFS]).await,
            Ok("s3") => run(world, feed, &[BUCKET]).await,
            _ => run(world, feed, &[HDFS, HDFS, BUCKET]).await,
        }
    })
}

#[test]
fn every_run_ends_exact() {
    run_seeds(300, Feed::Senders);
}

#[test]
fn every_run_with_kafka_ends_exact() {
    run_seeds(150, Feed::Kafka);
}

/// Each has once found a fault: in reading Avro's blocks, in a drain that waits for a schema, in retiring twice, and in
/// a kill while retiring.
#[test]
fn seeds_that_have_failed_end_exact() {
    for seed in [802, 775, 276, 9186] {
        assert!(run_seed(seed, Feed::Kafka, None).0 > 0);
    }
}

#[test]
fn a_retry_is_not_held_up_by_a_large_reject_that_the_disk_does_not_take() {
    assert!(run_seed(7176, Feed::Senders, None).0 > 0);
}

/// Each has once found a fault: in retrying an object that its writer had not seen yet, in a late write of a state, in a
/// first marker beside a late file in use, in a late delete of a state, and in acting on a ledger that was not synced.
#[test]
fn seeds_with_late_effects_end_exact() {
    for seed in [890, 3164] {
        assert!(run_seed(seed, Feed::Senders, None).0 > 0);
    }
    for seed in [2723, 8055, 10_831, 98_791] {
        assert!(run_seed(seed, Feed::Kafka, None).0 > 0);
    }
}

#[test]
fn a_late_parquet_file_may_be_in_use_at_the_marker() {
    assert!(run_seed(46_216, Feed::Senders, None).0 > 0);
}

fn run_seeds(count: u64, feed: Feed) {
    let (runs, events) =
        seeds(count).fold((0, 0), |(runs, events), seed| (runs + 1, events + run_seed(seed.seed(), feed, None).0));
    println!("{runs} runs with {events} acknowledged events ended exact");
    assert!(runs < 10 || events > runs * 20, "the faults leave too little to check");
}

#[test]
fn a_seed_replays_exactly() {
    for (seed, feed) in (0..14).zip([Feed::Senders, Feed::Kafka].into_iter().cycle()) {
        assert_eq!(run_seed(seed, feed, None), run_seed(seed, feed, None), "seed {seed}");
    }
}
