//! From one Millpond to another.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use crate::support::collector::Collector;
use crate::support::{append, free_port, numbered_lines, wait_for};
use crate::{finished, running, wait_for_accepted, wait_for_fault};

/// It follows `app.log`, and fails over from each of the ports to the next.
fn sender(ports: &[u16], settings: &str) -> Collector {
    let mut sender = Collector::new();
    let mut text =
        "r.type=TAILDIR; r.filegroups=f; r.filegroups.f=app.log; r.channels=c; c.type=memory; c.capacity=1000000
                    c.minimumRequiredSpace=1; g.processor.type=failover; g.sinks=k0 k1\n"
            .to_owned();
    for (index, port) in ports.iter().enumerate() {
        text += &format!(
            "k{index}.type=avro; k{index}.channel=c; k{index}.hostname=127.0.0.1; k{index}.port={port}; g.processor.priority.k{index}=-{index}\n"
        );
    }
    sender.configure(&(text + settings));
    sender.start();
    sender
}

/// Passes one connection on to `port`, and breaks it in place of the reply to its first batch. Then it stops listening.
fn losing_a_reply(port: u16) -> u16 {
    let listener = TcpListener::bind(("127.0.0.1", free_port())).unwrap();
    let own_port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let mut sender = listener.accept().unwrap().0;
        drop(listener);
        let mut collector = TcpStream::connect(("127.0.0.1", port)).unwrap();
        loop {
            let call = read_frame(&mut sender);
            collector.write_all(&call).unwrap();
            let reply = read_frame(&mut collector);
            if String::from_utf8_lossy(&call).contains("in doubt") {
                return;
            }
            sender.write_all(&reply).unwrap();
        }
    });
    own_port
}

/// A frame with one buffer, as Millpond writes it.
fn read_frame(stream: &mut TcpStream) -> Vec<u8> {
    let mut frame = vec![0; 12];
    stream.read_exact(&mut frame).unwrap();
    let len = u32::from_be_bytes(frame[8..].try_into().unwrap());
    stream.take(len.into()).read_to_end(&mut frame).unwrap();
    frame
}

/// The first collector has a line that its sender knows nothing of, and the second has the line after it.
fn with_a_batch_in_doubt() -> (Collector, [Collector; 2]) {
    let collectors = [running("memory", ""), running("memory", "")];
    let mut sender = sender(&[losing_a_reply(collectors[0].port), collectors[1].port], "");
    wait_for("both connections", || collectors.iter().all(|collector| collector.metric("source_fleet_senders") == 1.0));
    append(&sender.path("app.log"), "in doubt\n");
    wait_for("the doubt", || sender.metric("channel_in_doubt_events") == 1.0);
    sender.kill();
    sender.start();
    append(&sender.path("app.log"), "fails over\n");
    wait_for_accepted(&collectors[1], 1);
    assert!(sender.run("status").contains("1 events are in doubt"));
    (sender, collectors)
}

#[test]
fn a_batch_in_doubt_waits_for_its_collector_and_is_stored_once() {
    let (mut sender, mut collectors) = with_a_batch_in_doubt();
    collectors[0].kill();
    collectors[0].start();
    let text = std::fs::read_to_string(sender.path("flume.conf")).unwrap();
    std::fs::write(sender.path("flume.conf"), format!("{text}a1.sinks.k0.port={}\n", collectors[0].port)).unwrap();
    sender.signal(rustix::process::Signal::HUP);
    sender.wait_until_delivered();
    assert_eq!(collectors[0].metric("source_repeated_batches_total"), 1.0);
    assert!(collectors[0].run("status --check").contains("at 127.0.0.1: backlog "));
    sender.drain();
    collectors.iter_mut().for_each(Collector::drain);
    assert_eq!(collectors.map(|collector| finished(&collector, "out")), ["in doubt\n", "fails over\n"]);
}

#[test]
fn a_collector_shows_the_faults_of_its_senders_and_remembers_them_through_a_restart() {
    let mut collector = running("memory", "");
    let mut sender = sender(&[collector.port], "r.filegroups.f=missing/app.log");
    wait_for_fault(&collector, "SENDER FAULTS");
    sender.kill();
    collector.stop();
    collector.start();
    assert_eq!(collector.metric("source_fleet_senders"), 1.0);
}

#[test]
fn only_a_command_sends_a_batch_in_doubt_elsewhere_and_status_counts_that() {
    let (mut sender, mut collectors) = with_a_batch_in_doubt();
    assert!(sender.run("resend").starts_with("1 events go to any collector now"));
    sender.wait_until_delivered();
    assert!(sender.run("status").contains("1 events in doubt were sent elsewhere, and may be stored twice"));
    sender.drain();
    collectors[1].drain();
    assert_eq!(finished(&collectors[1], "out"), "fails over\nin doubt\n");
}

#[test]
fn a_collector_that_is_drained_under_load_leaves_no_batch_in_doubt() {
    let mut collectors = [running("memory", "r.maxFrameBytes=2000"), running("memory", "")];
    let mut sender = sender(&[collectors[0].port, collectors[1].port], "");
    append(&sender.path("app.log"), numbered_lines(0..300_000));
    wait_for_accepted(&collectors[0], 1000);
    collectors[0].drain();
    wait_for_accepted(&sender, 300_000);
    sender.drain();
    collectors[1].drain();
    let stored = collectors.map(|collector| finished(&collector, "out")).concat();
    let mut numbers: Vec<u64> = stored.lines().map(|line| line.parse().unwrap()).collect();
    numbers.sort_unstable();
    assert!(numbers == Vec::from_iter(0..300_000));
}

#[test]
fn an_event_that_the_collector_can_never_take_is_rejected_and_stops_nothing() {
    let mut collector = running("memory", "r.maxFrameBytes=2000; r.compression-type=deflate");
    let sender = sender(&[collector.port], "k0.compression-type=deflate");
    assert!(sender.run("check -f flume.conf --connect").contains("sink k0 reaches a Millpond"));
    append(&sender.path("app.log"), format!("a\n{:3000}\nb\n", ""));
    assert!(wait_for_fault(&sender, "REJECTS").contains("larger than the collector's maxFrameBytes"));
    wait_for_accepted(&collector, 2);
    collector.drain();
    assert_eq!(finished(&collector, "out"), "a\nb\n");
}
