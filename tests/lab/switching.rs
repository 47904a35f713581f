//! The steps of `docs/switching.md`, on real Flume.

use std::time::Duration;

use crate::support::hdfs::Hdfs;
use crate::support::java::{FLUME_1_11, Flume, jars, total};
use crate::support::sender::Load;
use crate::support::{free_port, usual, wait_for};

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn every_event_arrives_through_a_switch_and_the_way_back() {
    let hdfs = Hdfs::new(1, 1).up("");
    let (mut millpond, flume_port, entry) = (hdfs.collector(), free_port(), free_port());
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
        let (sender, load) =
            (start_sender(ports), Load::start(entry, 10, tallies.len() as u64 * 1_000_000, Duration::from_millis(10)));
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
