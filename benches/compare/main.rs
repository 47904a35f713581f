//! Millpond against Flume 1.11 and other peers, on real servers. `docs/reference/performance.md` gives the method.

mod alone;
mod events;
mod feed;
mod figures;
mod flume;
#[cfg(feature = "kafka")]
mod kafka;
mod limits;
mod load;
mod merging;
mod ours;
mod report;
mod sending;
mod stores;
#[path = "../../tests/support/mod.rs"]
mod support;
mod workloads;

use std::path::PathBuf;

use clap::Parser;

use feed::Feed;
use figures::Figures;
use report::{Round, Row};
use stores::Stores;
use workloads::{ALL, KAFKA, MAIN, Peer, Workload};

/// Flume's runs warm the DataNode up for Flume. So many events do that for Millpond.
const WARM_UP_EVENTS: u64 = 4_000_000;

#[derive(Parser)]
struct Args {
    /// What to run [default: all]
    #[arg(value_parser = ALL.iter().map(|workload| workload.key).chain(["senders", "idle", "scale", "backlog", "merge", "merge-intake", "merge-parquet"]).collect::<Vec<_>>())]
    parts: Vec<String>,
    /// How often Millpond and its peer take turns
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// In each run, a multiple of 2,000
    #[arg(long, default_value_t = 10_000_000)]
    events: u64,
    /// The same for Flume, which needs minutes for ten million
    #[arg(long, default_value_t = 200_000)]
    flume_events: u64,
    /// Flume's cores, as for taskset. Its sink hands each event to another thread, which is far cheaper on one core
    #[arg(long, default_value = "0")]
    flume_cores: String,
    /// Further settings for Flume's source r, channel c and sink k, such as "c.keep-alive=3; k.hdfs.batchSize=500"
    #[arg(long, default_value = "")]
    flume: String,
    /// The same for Millpond
    #[arg(long, default_value = "")]
    millpond: String,
    /// Run only Millpond, as for a profile
    #[arg(long)]
    alone: bool,
    /// Write the chart to this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    /// Cargo passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let args = Args::parse();
    if !args.bench {
        return println!("ignored: run `cargo bench`");
    }
    let wanted = |key: &str| args.parts.is_empty() || args.parts.iter().any(|part| part == key);
    assert!(
        cfg!(feature = "kafka") || !(wanted("kafka") || wanted("kafka-parquet")),
        "add --features kafka, or name the workloads to run"
    );
    if wanted("senders") {
        sending::run(args.rounds, args.alone);
        if args.parts == ["senders"] {
            return;
        }
    }
    let mut stores = Stores::start();
    let mut rows = Vec::new();
    eprintln!("warming HDFS up");
    limits::hdfs(&stores, 1_000_000_000, Figures { stored_bytes_an_event: 1.0, ..Figures::default() });

    ours::run(&stores, MAIN, &Feed::new(MAIN, WARM_UP_EVENTS), WARM_UP_EVENTS, "");
    for workload in ALL.into_iter().filter(|workload| wanted(workload.key)) {
        eprintln!("{}", workload.title);
        stores.s3 = (workload.peer == Peer::ObjectStore).then(support::s3::S3::up);
        let row = Row { workload, rounds: rounds(&args, &stores, workload) };
        if !args.alone {
            report::targets(&row).iter().chain(&report::figures(&row)).for_each(|line| eprintln!("  {line}"));
            rows.push(row);
        }
    }
    stores.s3 = None;
    if !rows.is_empty() {
        report::tables(&rows);
        args.chart.iter().for_each(|path| std::fs::write(path, report::chart(&rows)).unwrap());
    }
    if wanted("idle") {
        alone::idle(&stores);
    }
    if wanted("scale") {
        alone::scale(&stores, args.events);
    }
    if wanted("backlog") {
        alone::backlog(&stores);
    }
    if wanted("merge") {
        merging::speed(&stores, args.rounds);
    }
    if wanted("merge-intake") {
        merging::intake(&stores, args.rounds);
    }
    if wanted("merge-parquet") {
        merging::parquet_memory(&stores);
    }
}

/// Millpond and its peer take turns, so that a busy moment of the machine falls on both.
fn rounds(args: &Args, stores: &Stores, workload: Workload) -> Vec<Round> {
    let feed = Feed::new(workload, args.events);
    let events = args.events;
    let mut flume = (workload.peer == Peer::Flume && !args.alone)
        .then(|| flume::Warm::start(stores, workload, &feed, args.flume_events, &args.flume_cores, &args.flume));
    let round = |_| {
        let ours = ours::run(stores, workload, &feed, events, &args.millpond);
        let peer = match (workload.peer, &mut flume) {
            (_, Some(flume)) => flume.run(args.flume_events),
            (Peer::OneBucket, _) if !args.alone => ours::run(stores, MAIN, &Feed::new(MAIN, events), events, ""),
            (Peer::TextFromKafka, _) if !args.alone => ours::run(stores, KAFKA, &feed, events, ""),
            (Peer::Fdatasync, _) if !args.alone => limits::fdatasync(workload),
            (Peer::DuckDb, _) if !args.alone => limits::duckdb(workload, events),
            (Peer::ObjectStore, _) if !args.alone => limits::object_store(stores, events, ours),
            _ => Figures::default(),
        };
        let limit = match &feed {
            _ if args.alone => None,
            Feed::Senders(_) => (workload.key == MAIN.key).then(|| limits::hdfs(stores, events, ours)),
            #[cfg(feature = "kafka")]
            Feed::Topic(topic) => (workload.key == KAFKA.key).then(|| topic.read()),
        };
        eprintln!("  {ours:.2?}");
        Round { ours, peer, limit }
    };
    let mut rounds: Vec<_> = (0..args.rounds).map(round).collect();
    if let Some(bytes) = flume.map(flume::Warm::finish) {
        rounds.iter_mut().for_each(|round| round.peer.stored_bytes_an_event = bytes);
    }
    rounds
}
