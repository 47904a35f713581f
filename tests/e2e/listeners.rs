//! The sources that take lines from sockets, from requests and from commands.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream, UdpSocket};

use rustix::process::Signal;

use crate::support::collector::Collector;
use crate::support::{numbered_lines, post, wait_for};
use crate::{configure_source, finished, wait_for_accepted, wait_for_fault, write};

/// The channel has no sink, so it is full after its first batch.
const STUCK: &str = "c.capacity=1; c.keep-alive=0; k.channel=c2; c2.type=memory";

fn listening(source: &str, settings: &str) -> Collector {
    let mut collector = Collector::new();
    configure(&collector, source, settings);
    collector.start();
    collector
}

fn configure(collector: &Collector, source: &str, settings: &str) {
    let address = if source.contains("syslog") { "host" } else { "bind" };
    configure_source(
        collector,
        &format!("r.type={source}; r.{address}=127.0.0.1; r.port={}; {settings}", collector.port),
    );
}

#[test]
fn a_full_channel_stops_a_tcp_source_and_drops_nothing() {
    let mut collector = listening("netcat", STUCK);
    let mut stream = TcpStream::connect(("127.0.0.1", collector.port)).unwrap();
    let mut answers = stream.try_clone().unwrap();
    let reader = std::thread::spawn(move || std::io::read_to_string(&mut answers).unwrap());
    let writer = std::thread::spawn(move || {
        stream.write_all(numbered_lines(0..200_000).trim_end().as_bytes()).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
    });
    wait_for("a refusal", || collector.metric("source_refused_batches_total") > 0.0);
    configure(&collector, "netcat", "");
    collector.signal(Signal::HUP);
    writer.join().unwrap();
    assert!(reader.join().unwrap() == "OK\n".repeat(200_000));
    collector.drain();
    assert!(finished(&collector, "out") == numbered_lines(0..200_000));
}

#[test]
fn a_connection_that_is_reset_in_the_middle_of_a_line_is_a_fault() {
    let collector = listening("netcat", "");
    let mut stream = TcpStream::connect(("127.0.0.1", collector.port)).unwrap();
    stream.write_all(b"whole\nhal").unwrap();
    // To close with an unread answer resets the connection.
    stream.peek(&mut [0]).unwrap();
    drop(stream);
    assert!(wait_for_fault(&collector, "LINES LOST").contains("ack-every-event = false"));
}

#[test]
fn a_source_that_stops_keeps_what_has_arrived_although_its_channel_is_full() {
    let mut collector = listening("syslogtcp", STUCK);
    let mut stream = TcpStream::connect(("127.0.0.1", collector.port)).unwrap();
    stream.write_all(b"15 <1>1 - h first\n").unwrap();
    wait_for_accepted(&collector, 1);
    stream.write_all(b"18 <1>1 - h two\nlines").unwrap();
    wait_for("a refusal", || collector.metric("source_refused_batches_total") > 0.0);
    collector.stop();
    configure(&collector, "syslogtcp", "");
    collector.start();
    collector.drain();
    assert_eq!(finished(&collector, "out"), "first\ntwo\nlines\n");
}

#[test]
fn each_datagram_is_stored_or_counted_as_dropped() {
    let mut collector = listening("netcatudp", "");
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    collector.freeze();
    for _ in 0..20_000 {
        socket.send_to(&[b'x'; 1000], ("127.0.0.1", collector.port)).unwrap();
    }
    collector.signal(Signal::CONT);
    wait_for_fault(&collector, "DROPPED DATAGRAMS");
    wait_for("each datagram to count", || {
        collector.metric("source_accepted_events_total") + collector.metric("source_dropped_datagrams_total")
            == 20_000.0
    });
    let accepted = collector.metric("source_accepted_events_total") as usize;
    collector.drain();
    assert_eq!(finished(&collector, "out").lines().count(), accepted);
}

#[test]
fn http_answers_200_only_for_what_the_journal_has() {
    let mut collector = listening("http", &format!("r.maxFrameBytes=2000; {STUCK}"));
    let status = |body: &str| post(collector.port, "/", "application/json", body.as_bytes());
    assert_eq!(status(r#"[{"body":"kept"}]"#), 200);
    assert_eq!(status(r#"[{"body":"no room"}]"#), 503);
    assert_eq!(status(r#"[{"body":"#), 400);
    assert_eq!(status(&format!(r#"[{{"body":"{:2000}"}}]"#, "")), 413);
    collector.kill();
    configure(&collector, "http", "");
    collector.start();
    collector.drain();
    assert_eq!(finished(&collector, "out"), "kept\n");
}

fn running_script(script: &str, settings: &str) -> Collector {
    let mut collector = Collector::new();
    write(&collector, "script", script);
    configure_source(&collector, &format!("r.type=exec; r.command=sh script; {settings}"));
    collector.start();
    collector
}

#[test]
fn a_command_waits_for_a_full_channel_and_its_end_is_shown() {
    let mut collector = running_script("seq 0 299999; echo 'it broke' >&2; exit 3", STUCK);
    wait_for("a refusal", || collector.metric("source_refused_batches_total") > 0.0);
    configure_source(&collector, "r.type=exec; r.command=sh script");
    collector.signal(Signal::HUP);
    assert!(wait_for_fault(&collector, "COMMAND FAILS").contains("exit status: 3: it broke"));
    collector.drain();
    assert!(finished(&collector, "out") == numbered_lines(0..300_000));
}

#[test]
fn the_children_of_a_command_end_with_millpond() {
    for signal in [Signal::TERM, Signal::KILL] {
        let mut collector = running_script("(trap '' TERM; exec sleep 1000) & echo $! >child; echo started; wait", "");
        wait_for_accepted(&collector, 1);
        let mut child = String::new();
        std::fs::File::open(collector.path("child")).unwrap().read_to_string(&mut child).unwrap();
        let is_alive =
            || std::fs::read_to_string(format!("/proc/{}/stat", child.trim())).is_ok_and(|stat| !stat.contains(") Z"));
        assert!(is_alive());
        collector.signal(signal);
        collector.wait();
        wait_for("the child to end", || !is_alive());
    }
}

#[test]
fn check_and_try_know_the_sources_of_senders() {
    let collector = Collector::new();
    configure_source(&collector, "r.type=exec; r.command=tail -n 0 -F /var/log/app/*.log");
    let said = collector.run("check -f flume.conf");
    assert!(said.contains("a1.sources.r.filegroups.f1 = /var/log/app/.*[.]log\n"), "{said}");

    configure(&collector, "syslogudp", "k.type=avro; k.hostname=collector1; k.port=4141");
    write(&collector, "lines", "<34>1 2024-03-05T07:08:09Z web su: failed\n");
    let said = collector.run("try -f flume.conf lines");
    assert!(said.contains("host=web, priority=34, timestamp=1709622489000, version=1} su: failed"), "{said}");
    assert!(said.contains("sink k: the collector at collector1:4141"), "{said}");
}
