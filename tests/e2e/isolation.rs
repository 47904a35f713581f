//! One bad event, directory or script stops nothing else.

use std::io::Write;
use std::net::TcpStream;

use crate::support::collector::Collector;
use crate::support::sender::{Sender, event, frame, send};
use crate::support::wait_for;
use crate::{SCRIPT, SECOND_CHANNEL, configure, finished, running, write};

#[test]
fn a_rejected_line_does_not_tie_its_batch_to_a_full_channel() {
    // Channel c has no sink, and is the first of the source.
    let collector = running(
        "memory",
        &format!(
            "{SECOND_CHANNEL} c.capacity=1; c.transactionCapacity=1; c.keep-alive=0; k.channel=c2; k.hdfs.path=file:copy
             r.interceptors=j; r.interceptors.j.type=json; r.interceptors.j.headers=to=to
             r.selector.type=multiplexing; r.selector.header=to; r.selector.mapping.full=c; r.selector.default=c2"
        ),
    );
    let mut sender = Sender::connect(collector.port).unwrap();
    let for_full = [event(&[], r#"{"to":"full"}"#)];
    assert!(sender.send(&for_full).unwrap());
    assert!(!sender.send(&for_full).unwrap());
    assert!(sender.send(&[event(&[], r#"{"to":"other"}"#), event(&[], "no JSON")]).unwrap());
    wait_for("the reject", || collector.run("rejects").contains("1: json: the body is not a JSON object"));
}

/// Sends the troubled event until it is refused. Then healthy ones must still be taken.
fn assert_only_trouble_is_refused(settings: &str, troubled: &[(&str, &str)]) {
    let collector = running("file", &format!("c.maxJournalBytes=20000000; c.keep-alive=0; {settings}"));
    std::fs::create_dir(collector.path("out")).unwrap();
    write(&collector, "out/blocked", "");
    let mut sender = Sender::connect(collector.port).unwrap();
    let trouble = vec![event(troubled, vec![b'x'; 10_000]); 50];
    let mut troubled_bytes = 0;
    // Segments that have not been freed yet count too, so a refusal can come a few batches early, and end again.
    let mut send_until_refused = |sender: &mut Sender| {
        wait_for("the refusal", || {
            let is_taken = sender.send(&trouble).unwrap();
            troubled_bytes += if is_taken { 500_000 } else { 0 };
            !is_taken && collector.run("status").lines().next().unwrap().contains("PARTLY FULL")
        })
    };
    send_until_refused(&mut sender);
    let healthy = vec![event(&[("b", "fine"), ("timestamp", "1")], vec![b'x'; 10_000]); 50];
    // Twice the limit in all.
    for _ in 0..80 {
        wait_for("room for a healthy batch", || sender.send(&healthy).unwrap());
    }
    wait_for("the healthy events", || collector.metric("sink_stored_events_total") == 4000.0);
    send_until_refused(&mut sender);
    assert!(troubled_bytes <= 22_000_000, "{troubled_bytes} troubled bytes were taken");
}

#[test]
fn a_parked_directory_that_fills_the_journal_refuses_only_its_own_batches() {
    assert_only_trouble_is_refused("", &[("b", "blocked")]);
}

#[test]
fn a_flood_of_rejects_refuses_only_the_batches_with_rejects() {
    assert_only_trouble_is_refused("k.hdfs.path=file:out/%Y", &[]);
}

/// An event with the body `slow` takes milliseconds.
fn with_slow_script(settings: &str) -> Collector {
    let mut collector = Collector::new();
    write(&collector, "s.rhai", "if body == `slow` { let sum = 0; for step in 0..100000 { sum += step } }");
    configure(&collector, "memory", &format!("{SCRIPT}{settings}"));
    collector.start();
    collector
}

#[test]
fn past_the_time_for_a_batch_its_remaining_events_are_rejected_and_it_is_answered() {
    let collector = with_slow_script("r.maxInterceptorMillis=200");
    send(collector.port, &vec![event(&[], "slow"); 10_000]);
    let stored = || collector.metric("sink_stored_events_total");
    wait_for("each event to count", || stored() + collector.metric("sink_rejected_events_total") == 10_000.0);
    assert!(stored() < 10_000.0);
    assert!(collector.run("rejects").contains("the interceptors did not reach it"));
}

#[test]
fn batches_that_nobody_waits_for_are_given_up_and_hold_no_core() {
    let mut collector = with_slow_script("r.maxInterceptorMillis=3600000");
    let minutes_of_work = frame(true, &vec![event(&[], "slow"); 20_000]);
    let mut slow_senders: Vec<_> = (0..8).map(|_| TcpStream::connect(("127.0.0.1", collector.port)).unwrap()).collect();
    slow_senders.iter_mut().for_each(|sender| sender.write_all(&minutes_of_work).unwrap());
    wait_for("the slow batches", || collector.cpu_seconds() > 2.0);
    send(collector.port, &[event(&[], "quick")]);
    drop(slow_senders);
    wait_for("their work to stop", || collector.metric("source_abandoned_batches_total") == 8.0);
    collector.drain();
    assert_eq!(finished(&collector, "out"), "quick\n");
}
