//! The steps of `docs/guides/switching.md`, on real Flume.

use std::process::Command;
use std::time::Duration;

use crate::support::collector::Collector;
use crate::support::hdfs::Hdfs;
use crate::support::java::{FLUME_1_11, Flume, jars, total};
use crate::support::sender::{BATCH, Load};
use crate::support::{files_in, free_port, output, usual, wait_for};

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn every_event_arrives_through_a_switch_and_the_way_back() {
    let hdfs = Hdfs::new(1, 1).up("");
    let mut millpond = hdfs.collector();
    let flume_port = free_port();
    let entry = free_port();
    let settings = |port| {
        usual(port, "file", &format!("{}/t/%{{b}}", hdfs.url()))
            + "k.hdfs.rollInterval=3600; k.hdfs.fileType=CompressedStream; k.hdfs.codeC=gzip"
    };
    let start_flume = || Flume::start(&hdfs.class_path(FLUME_1_11), &settings(flume_port), &[flume_port]);
    let start_sender = |ports: &[u16]| {
        let sinks: String = ports
            .iter()
            .map(|port| {
                format!("k{port}.type=avro; k{port}.channel=c; k{port}.hostname=127.0.0.1; k{port}.port={port};")
            })
            .collect();
        let names: String = ports.iter().map(|port| format!(" k{port}")).collect();
        let group = if ports.len() > 1 {
            format!("g.sinks={names}; g.processor.type=load_balance; g.processor.backoff=true")
        } else {
            String::new()
        };
        Flume::start(
            &jars(FLUME_1_11),
            &format!(
                "r.type=avro; r.bind=127.0.0.1; r.port={entry}; r.channels=c; c.type=memory; c.capacity=1000000; {sinks} {group}"
            ),
            &[entry],
        )
    };
    let empty = |flume: &Flume| {
        let metrics = flume.metrics();
        total(&metrics, "CHANNEL", "ChannelSize") == 0
            && total(&metrics, "SINK", "EventDrainSuccessCount") == total(&metrics, "SOURCE", "EventAcceptedCount")
    };
    let mut tallies = Vec::new();
    let mut send_through = |ports: &[u16]| {
        let sender = start_sender(ports);
        let load = Load::start(entry, 10, tallies.len() as u64 * 1_000_000, Duration::from_millis(10));
        load.wait_for_more(5000);
        tallies.push(load.finish());
        wait_for("the sender to pass everything on", || empty(&sender));
    };

    let mut flume = start_flume();
    // 1. Check the file.
    millpond.configure(&settings(millpond.port));
    assert!(millpond.run("check -f flume.conf --connect").contains("Millpond can run agent a1"));
    // 2 and 3. Start Millpond, and add it to the senders' sink group.
    millpond.start();
    send_through(&[flume_port, millpond.port]);
    assert!(
        millpond.metric("source_accepted_events_total") > 0.0
            && total(&flume.metrics(), "SOURCE", "EventAcceptedCount") > 0
    );
    // 4. Take Flume out of the group, let it drain, and retire it: here so roughly that it leaves its files open.
    send_through(&[millpond.port]);
    wait_for("Flume's channel to drain", || empty(&flume));
    flume.daemon.kill();
    // 5. Recover what it left.
    assert!(millpond.run("recover /t --older-than 0").contains("plan for 10 file(s)"));
    let report = millpond.run("recover /t --older-than 0 --apply");
    assert!(report.contains("10 file(s) are recovered") && !report.contains("its writer is alive"), "{report}");
    // Going back.
    flume = start_flume();
    send_through(&[flume_port]);
    millpond.drain();
    wait_for("Flume's channel to drain", || empty(&flume));
    flume.daemon.terminate();
    hdfs.assert_exact("/t", &tallies);
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn a_collector_is_swapped_in_place_with_its_backlog() {
    let hdfs = Hdfs::new(1, 1).up("");
    let mut millpond = hdfs.collector();
    let dirs = format!("c.dataDirs={0}/data; c.checkpointDir={0}/checkpoint;", millpond.home.path().display());
    let settings = usual(millpond.port, "file", &format!("{}/t", hdfs.url())) + &*dirs;
    // Its sink cannot write, so that it has a backlog.
    let mut flume = Flume::start(
        &hdfs.class_path(FLUME_1_11),
        &format!("{settings} k.hdfs.path=file:/dev/null/t"),
        &[millpond.port],
    );
    let load = Load::gentle(millpond.port, 1);
    load.wait_for_more(3000);
    millpond.configure(&settings);
    let refusal = millpond.command("import -f flume.conf --apply").output().unwrap();
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("Stop Flume first"), "{refusal:?}");
    flume.daemon.terminate();
    millpond.run("import -f flume.conf --apply");
    millpond.start();
    load.wait_for_more(3000);
    let tally = load.finish();
    millpond.drain();
    hdfs.assert_exact("/t", &[tally]);
}

/// The numbers of the events in the files of a `file_roll` sink.
fn numbers_in(dir: &std::path::Path) -> Vec<u64> {
    let text: String = files_in(dir).iter().map(|path| std::fs::read_to_string(path).unwrap()).collect();
    text.lines().map(|line| line.split(' ').next().unwrap().parse().unwrap()).collect()
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn import_reads_what_flume_would_deliver_after_each_of_twenty_kills() {
    const TAKEN_AT_ONCE: usize = 37;
    let home = tempfile::tempdir().unwrap();
    let port = free_port();
    let seed = fastrand::u64(..);
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let channel = |root: &std::path::Path| {
        format!(
            "c.type=file; c.dataDirs={0}/a,{0}/b; c.checkpointDir={0}/check; c.checkpointInterval=700; c.maxFileSize=100000; c.capacity=100000
             c.transactionCapacity=1000; c.useDualCheckpoints=true; c.backupCheckpointDir={0}/backup; c.compressBackupCheckpoint=true\n",
            root.display()
        )
    };
    // Flume's own sinks are never slow, but a second collector that takes its time makes one so.
    let mut slow = Collector::new();
    std::fs::write(slow.path("slow.rhai"), "for step in 0..600 {}").unwrap();
    slow.configure(&format!(
        "r.type=avro; r.bind=127.0.0.1; r.port={}; r.channels=c; c.type=memory; k.type=null; k.channel=c
         r.interceptors=s; r.interceptors.s.type=script; r.interceptors.s.file=slow.rhai",
        slow.port
    ));
    slow.start();
    let busy = format!(
        "{} r.type=avro; r.bind=127.0.0.1; r.port={port}; r.channels=c
         k.type=avro; k.channel=c; k.hostname=127.0.0.1; k.port={}; k.batch-size={TAKEN_AT_ONCE}",
        channel(home.path()),
        slow.port
    );
    let mut unreadable_rounds = 0;
    for round in 0..20 {
        let mut flume = Flume::start(&jars(FLUME_1_11), &busy, &[port]);
        let loads =
            [0, 1].map(|sender| Load::start(port, 3, (2 * round + sender) * 1_000_000, Duration::from_millis(15)));
        loads[0].wait_for_more(500);
        std::thread::sleep(Duration::from_millis(random.u64(..1500)));
        flume.daemon.kill();
        drop(loads.map(Load::finish));

        let [for_flume, mut millpond] = [Collector::new(), Collector::new()];
        let draining = |copy: &Collector| {
            output(Command::new("cp").arg("-a").arg(home.path().join(".")).arg(copy.home.path()));
            std::fs::create_dir(copy.path("out")).unwrap();
            match round % 5 {
                3 => std::fs::write(copy.path("check/checkpoint.meta"), "").unwrap(),
                4 => ["check", "backup"].into_iter().for_each(|dir| std::fs::remove_dir_all(copy.path(dir)).unwrap()),
                _ => {}
            }
            let sink = format!(
                "k.type=file_roll; k.channel=c; k.sink.rollInterval=0; k.sink.batchSize=1000; k.sink.directory={}",
                copy.path("out").display()
            );
            channel(copy.home.path()) + &*sink
        };
        let mut restarted = Flume::start(&jars(FLUME_1_11), &draining(&for_flume), &[]);
        millpond.configure(&draining(&millpond));
        let report = millpond.run("import -f flume.conf --apply");
        millpond.spawn("agent -f flume.conf");
        millpond.wait_for_log("the journal is in");
        wait_for("the control socket", || millpond.command("status").output().unwrap().status.success());
        millpond.drain();
        // Any kill can tear a record, and Flume itself cannot get past such a record.
        let has_given_up = || restarted.daemon.log().contains("Failed to start the file channel");
        wait_for("Flume to deliver its backlog", || {
            let metrics = restarted.metrics();
            let taken = total(&metrics, "CHANNEL", "EventTakeAttemptCount");
            let is_empty = total(&metrics, "CHANNEL", "ChannelSize") == 0;
            taken > total(&metrics, "SINK", "EventDrainSuccessCount") && is_empty || has_given_up()
        });
        if has_given_up() {
            println!("round {round}: Flume cannot read its own logs, so there is nothing to compare with. {report}");
            assert!(!numbers_in(&millpond.path("out")).is_empty());
            unreadable_rounds += 1;
            assert!(unreadable_rounds <= 4, "too few rounds are compared");
            // The next round's Flume would not start either.
            for dir in ["a", "b", "check", "backup"] {
                std::fs::remove_dir_all(home.path().join(dir)).unwrap();
            }
            continue;
        }
        restarted.daemon.terminate();

        let [expected, found] = [&for_flume, &millpond].map(|copy| numbers_in(&copy.path("out")));
        println!("round {round}: {report}");
        // Flume keeps a transaction that was open at its checkpoint in a hash table, which gives it no order.
        let batches =
            |numbers: &[u64]| Vec::from_iter(numbers.iter().skip(2 * TAKEN_AT_ONCE).map(|number| number / BATCH));
        assert!(
            batches(&found) == batches(&expected),
            "{} events for {}, or in another order",
            found.len(),
            expected.len()
        );
        let [expected, found] = [expected, found].map(|mut numbers| {
            numbers.sort_unstable();
            numbers
        });
        assert!(!found.is_empty() && found == expected, "the events differ");
    }
}
