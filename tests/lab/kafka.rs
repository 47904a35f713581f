//! Kafka's source, channel and sink on a real broker, beside real Flume.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::process::Signal;

use crate::support::collector::Collector;
use crate::support::hdfs::Hdfs;
use crate::support::java::{FLUME_1_11, FLUME_KAFKA, Flume, jars, total};
use crate::support::kafka::{Broker, CHANNEL, Producer, Record, SINK, SOURCE, record};
use crate::support::secured::Kdc;
use crate::support::sender::{BATCH, Tally, event, numbered, send};
use crate::support::{files_in, free_port, now_ms, output, wait_for};

/// Source `r` in group `flume`, channel `c`, and sink `k` with text files.
pub fn reading(broker: &Broker, topic: &str, channel: &str, path: &str) -> String {
    format!(
        "r.type={SOURCE}; r.channels=c; r.kafka.bootstrap.servers={}; r.kafka.topics={topic}; r.batchDurationMillis=50
         r.kafka.consumer.auto.offset.reset=earliest; c.type={channel}; c.capacity=1000000; c.transactionCapacity=10000
         k.type=hdfs; k.channel=c; k.hdfs.path={path}; k.hdfs.rollInterval=60; k.hdfs.rollSize=0; k.hdfs.rollCount=0
         k.hdfs.batchSize=2000; k.hdfs.fileType=DataStream\n",
        broker.address
    )
}

pub fn local(collector: &Collector, name: &str) -> String {
    format!("file://{}", collector.path(name).display())
}

pub fn lines_in(collector: &Collector, name: &str) -> Vec<String> {
    let text: String =
        files_in(&collector.path(name)).iter().map(|path| std::fs::read_to_string(path).unwrap()).collect();
    text.lines().map(str::to_owned).collect()
}

fn send_numbers(producer: &Producer, numbers: Range<u64>, partitions: u64) {
    let one = |number| Record { partition: Some((number % partitions) as i32), ..record(numbered(number, 1).body) };
    producer.send(numbers.map(one));
}

fn all_of(records: u64) -> [Tally; 1] {
    [Tally { first: 0, batches: vec![Some(true); (records / BATCH) as usize] }]
}

fn flume_with_kafka(hdfs: &Hdfs) -> String {
    format!("{}:{}", hdfs.class_path(FLUME_1_11), jars(FLUME_KAFKA))
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn two_collectors_stay_exact_through_kills_freezes_and_a_restart_of_the_broker() {
    let hdfs = Hdfs::new(1, 1).up("");
    let mut broker = Broker::new().up("", "");
    broker.create("t", 6);
    let mut collectors = ["file", "memory"].map(|channel| {
        let mut collector = hdfs.collector();
        let quick =
            "r.kafka.consumer.session.timeout.ms=2000; r.kafka.consumer.heartbeat.interval.ms=300; r.batchSize=50";
        collector.configure(&(reading(&broker, "t", channel, &format!("{}/t/%{{partition}}", hdfs.url())) + quick));
        collector.start();
        collector
    });
    let producer = broker.producer("t");
    let stop = AtomicBool::new(false);
    let seed = fastrand::u64(..);
    println!("seed {seed}");
    let sent = std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            let starts = (0..).step_by(BATCH as usize).take_while(|_| !stop.load(Relaxed));
            starts.fold(0, |_, start| {
                send_numbers(&producer, start..start + BATCH, 6);
                std::thread::sleep(Duration::from_millis(20));
                start + BATCH
            })
        });
        let _stop_also_at_a_panic = Raise(&stop);
        let mut random = fastrand::Rng::with_seed(seed);
        for round in 0..20 {
            wait_for("both to read", || {
                collectors.iter().all(|collector| collector.metric("kafka_assigned_partitions") == 3.0)
            });
            let [first, second] = &mut collectors;
            let (victim, other) = if round % 4 < 2 { (first, second) } else { (second, first) };
            let before = victim.metric("source_accepted_events_total");
            wait_for("more records", || victim.metric("source_accepted_events_total") > before);
            // This spreads the moment over appending, committing and writing.
            std::thread::sleep(Duration::from_millis(random.u64(..60)));
            let takes_over = || wait_for("the other to take over", || other.metric("kafka_assigned_partitions") == 6.0);
            if round % 2 == 0 {
                victim.kill();
                random.bool().then(takes_over);
                victim.start();
            } else {
                victim.freeze();
                takes_over();
                victim.signal(Signal::CONT);
            }
            if round == 10 {
                broker.start();
            }
        }
        stop.store(true, Relaxed);
        load.join().unwrap()
    });
    collectors[0].drain();
    broker.wait_until_read("flume", "t");
    collectors[1].drain();
    hdfs.assert_exact("/t", &all_of(sent));
}

struct Raise<'a>(&'a AtomicBool);

impl Drop for Raise<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Header `h=v` and the body, in Flume's event format.
fn flume_event(body: &str) -> Vec<u8> {
    [b"\x02\x02h\x02v\x00", &[2 * body.len() as u8][..], body.as_bytes()].concat()
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn files_and_records_equal_those_of_flume() {
    let hdfs = Hdfs::new(1, 1).up("");
    let broker = Broker::new().up("", "");
    let read_topics = ["plain.a", "plain.b", "events"];
    for topic in read_topics.into_iter().chain(["flume-sink", "millpond-sink", "flume-channel", "millpond-channel"]) {
        broker.create(topic, 5);
    }
    let time = |number: i64| 1_700_000_000_000 + number * 3_600_000;
    for topic in read_topics {
        broker.producer(topic).send((0..40).map(|number| {
            let body = format!("grüße {number}");
            Record {
                partition: Some(number as i32 % 5),
                key: (number % 3 == 0).then(|| format!("key {number}")),
                value: if topic == "events" { Some(flume_event(&body)) } else { (number != 7).then(|| body.into()) },
                timestamp_ms: Some(time(number)),
                headers: [("trace", "old"), ("trace", "new"), ("other", "x")]
                    .map(|(key, value)| (key.into(), value.into()))
                    .into(),
            }
        }));
    }
    let settings = |who: &str, port: u16| {
        let servers = format!("kafka.bootstrap.servers={}", broker.address);
        let files = |name: &str, path: &str| {
            format!(
                "k{name}.type=hdfs; k{name}.channel=c{name}; k{name}.hdfs.path={}/{who}/{name}/{path}; k{name}.hdfs.fileType=DataStream
                 k{name}.serializer=HEADER_AND_TEXT; k{name}.hdfs.rollSize=0; k{name}.hdfs.rollCount=0; k{name}.hdfs.rollInterval=0\n",
                hdfs.url()
            )
        };
        let source = |name: &str| {
            format!(
                "r{name}.type={SOURCE}; r{name}.{servers}; r{name}.channels=c{name}; r{name}.kafka.consumer.group.id={who}-{name}
                 r{name}.kafka.consumer.auto.offset.reset=earliest; c{name}.type=memory; c{name}.capacity=1000; c{name}.transactionCapacity=1000\n"
            ) + &files(name, "%Y%m%d/%{partition}")
        };
        format!(
            r"{} rp.kafka.topics.regex=plain\\..; rp.header.id=trace; rp.topicHeader=from; kp.hdfs.filePrefix=%{{from}}
            {} re.kafka.topics=events; re.useFlumeEventFormat=true; re.setTopicHeader=false
            cc.type={CHANNEL}; cc.{servers}; cc.kafka.topic=events; cc.kafka.consumer.group.id={who}-c; {}
            r.type=avro; r.bind=127.0.0.1; r.port={port}; r.channels=cs cw; cs.type=memory
            ks.type={SINK}; ks.channel=cs; ks.{servers}; ks.kafka.topic={who}-sink; ks.partitionIdHeader=to; ks.timestampHeader=timestamp; ks.header.id=trace
            cw.type={CHANNEL}; cw.{servers}; cw.kafka.topic={who}-channel; cw.parseAsFlumeEvent=false",
            source("p"),
            source("e"),
            files("c", "%{h}")
        )
    };
    let mut millpond = hdfs.collector();
    let flume_port = free_port();
    let mut flume = Flume::start(&flume_with_kafka(&hdfs), &settings("flume", flume_port), &[flume_port]);
    millpond.configure(&settings("millpond", millpond.port));
    assert!(millpond.run("check -f flume.conf --connect").contains("plain.b (5 partitions)"));
    millpond.start();
    millpond.wait_for_log("listening on");
    let one = |number: i64| {
        let key = format!("schlüssel {number}");
        let time = time(number).to_string();
        let headers = [("key", &*key), ("timestamp", &time), ("id", "7"), ("to", "2")];
        event(&headers[..if number % 10 == 0 { 4 } else { 3 }], number.to_string())
    };
    [flume_port, millpond.port].iter().for_each(|port| send(*port, &Vec::from_iter((0..60).map(one))));
    wait_for("Flume", || total(&flume.metrics(), "SINK", "EventDrainSuccessCount") == 4 * 40 + 60);
    wait_for("Millpond", || millpond.metric("source_accepted_events_total") == 4.0 * 40.0 + 60.0);
    flume.daemon.terminate();
    millpond.drain();

    // Flume shows headers in the order of a hash table, and its Kafka channel takes partitions in any order.
    let tree = |who: &str| {
        let mut tree = BTreeMap::<_, BTreeSet<_>>::new();
        for file in hdfs.dump(&format!("/{who}")) {
            let name = file.path.split_once(who).unwrap().1.rsplit_once('.').unwrap().0.to_owned();
            let parts =
                |line: &String| BTreeSet::from_iter(line.split(['{', ',', '}']).map(|part| part.trim().to_owned()));
            tree.entry(name).or_default().extend(file.records.iter().map(parts));
        }
        tree
    };
    let expected = tree("flume");
    assert_eq!(expected.values().map(BTreeSet::len).sum::<usize>(), 4 * 40);
    assert_eq!(tree("millpond"), expected);
    for (kind, is_timed) in [("sink", true), ("channel", false)] {
        let records = |who: &str| {
            let all = broker.read(&format!("{who}-{kind}")).into_iter();
            BTreeSet::from_iter(all.map(|own| Record { timestamp_ms: own.timestamp_ms.filter(|_| is_timed), ..own }))
        };
        assert_eq!(records("flume").len(), 60);
        assert_eq!(records("millpond"), records("flume"));
    }
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn a_group_goes_from_flume_to_millpond_and_back() {
    let hdfs = Hdfs::new(1, 1).up("");
    let broker = Broker::new().up("", "");
    broker.create("t", 3);
    let settings = reading(&broker, "t", "memory", &format!("{}/t", hdfs.url()));
    let producer = broker.producer("t");
    let with_flume = |numbers: Range<u64>| {
        send_numbers(&producer, numbers.clone(), 3);
        let mut flume = Flume::start(&flume_with_kafka(&hdfs), &settings, &[]);
        wait_for("Flume", || total(&flume.metrics(), "SINK", "EventDrainSuccessCount") >= numbers.end - numbers.start);
        broker.wait_until_read("flume", "t");
        flume.daemon.terminate();
    };
    with_flume(0..3000);
    send_numbers(&producer, 3000..6000, 3);
    let mut millpond = hdfs.collector();
    millpond.configure(&settings);
    millpond.start();
    broker.wait_until_read("flume", "t");
    assert!(millpond.run("status").contains("3 partitions"));
    millpond.wait_for_log("the group has given this source its partitions");
    millpond.drain();
    with_flume(6000..9000);
    hdfs.assert_exact("/t", &all_of(9000));
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn backlogs_gaps_and_records_that_cannot_pass() {
    let broker = Broker::new().up("", "message.max.bytes=20000");
    a_week_of_backlog_marks_each_day(&broker);
    a_gap_is_counted_and_a_broken_record_rejected(&broker);
    a_sink_rejects_what_the_broker_never_takes(&broker);
    a_channel_with_both_sides_passes_events_on(&broker);
    a_collector_that_only_reads_kafka_retries_its_rejects(&broker);
    rejects_go_to_a_topic(&broker);
    retiring_a_reader_of_kafka_names_the_loss_and_needs_a_flag(&broker);
    a_script_that_splits_a_backlog_rejects_nothing(&broker);
}

/// It reads the topic from its start, through a script.
fn with_script(broker: &Broker, topic: &str, script: &str, settings: &str) -> Collector {
    let mut collector = Collector::new();
    std::fs::write(collector.path("s.rhai"), script).unwrap();
    let own = format!(
        "r.interceptors=s; r.interceptors.s.type=script; r.interceptors.s.file=s.rhai
         r.kafka.consumer.group.id={topic}; {settings}"
    );
    collector.configure(&(reading(broker, topic, "file", &local(&collector, "out")) + &*own));
    collector.start();
    broker.wait_until_read(topic, topic);
    collector
}

fn a_collector_that_only_reads_kafka_retries_its_rejects(broker: &Broker) {
    broker.create("retried", 1);
    broker.producer("retried").send([record("one")]);
    let mut collector = with_script(broker, "retried", "reject(`not yet`)", "");
    wait_for("the reject", || collector.run("rejects").contains("not yet"));
    std::fs::write(collector.path("s.rhai"), "body += ` at ${headers.offset}`").unwrap();
    collector.signal(rustix::process::Signal::HUP);
    collector.wait_for_log("the configuration is reloaded");
    assert!(collector.run("rejects --retry").contains("0 rejected again"));
    collector.drain();
    assert_eq!(lines_in(&collector, "out"), ["one at 0"]);
}

fn retiring_a_reader_of_kafka_names_the_loss_and_needs_a_flag(broker: &Broker) {
    broker.create("lost", 1);
    broker.producer("lost").send([record("one")]);
    let settings = "k.hdfs.path=file:out/%Y%m%d; k.partition.marker=_SUCCESS";
    let mut collector = with_script(broker, "lost", "", settings);
    collector.stop();
    let listed = collector.run("partitions -f flume.conf");
    let words: Vec<_> = listed.split("  collector ").nth(1).unwrap().split([' ', ':']).collect();
    let [host, in_name, journal, ..] = words[..] else { panic!("{listed}") };
    assert_eq!(in_name, journal, "a collector without a port is named by its journal");

    let retire = format!("retire {host}:{journal} -f flume.conf --force");
    let refused = collector.command(&retire).output().unwrap();
    assert!(!refused.status.success() && String::from_utf8_lossy(&refused.stdout).contains("will lack them"));
    assert!(collector.run(&format!("{retire} --accept-loss")).contains("is retired"));
}

fn rejects_go_to_a_topic(broker: &Broker) {
    broker.create("mixed", 1);
    broker.create("dead", 1);
    broker.producer("mixed").send([record("good"), record("bad")]);
    let mut collector = with_script(broker, "mixed", "if body == `bad` { reject(`no`) }", "c.rejects.topic=dead");
    collector.run("drain");
    collector.wait();
    assert_eq!(lines_in(&collector, "out"), ["good"]);
    let [dead] = &broker.read("dead")[..] else { panic!("not one reject") };
    let line: serde_json::Value = serde_json::from_slice(dead.value.as_ref().unwrap()).unwrap();
    assert_eq!([&line["body"], &line["stage"], &line["source"]], ["bad", "interceptors", "r"]);
}

/// The first batch of the backlog grows to 100 MB.
fn a_script_that_splits_a_backlog_rejects_nothing(broker: &Broker) {
    broker.create("split", 1);
    broker.producer("split").send(vec![record("x".repeat(10)); 1000]);
    let script = "body.pad(10000, `x`); for part in 0..9 { emit(body, #{}) }";
    let mut collector = with_script(broker, "split", script, "");
    collector.wait_until_delivered();
    assert_eq!(collector.metric("sink_rejected_events_total"), 0.0);
    assert_eq!(collector.metric("sink_stored_events_total"), 10_000.0);
    collector.drain();
}

fn a_week_of_backlog_marks_each_day(broker: &Broker) {
    broker.create("week", 3);
    let mut collector = Collector::new();
    let day = 86_400_000;
    // The second partition has the same days again, and the third is idle.
    for partition in 0..2 {
        let one = |number: i64| Record {
            partition: Some(partition),
            timestamp_ms: Some(now_ms() - (9 - number / 1000) * day),
            ..record(number.to_string())
        };
        let producer = broker.producer("week");
        (0..70).for_each(|batch| producer.send((batch * 100..batch * 100 + 100).map(one)));
    }
    let marking = "r.batchSize=20; r.kafka.consumer.group.id=week; k.partition.marker=_SUCCESS; k.partition.delay=1; k.partition.quiet=1";
    collector.configure(&(reading(broker, "week", "file", &local(&collector, "out/%Y%m%d")) + marking));
    collector.start();
    wait_for("seven markers", || {
        files_in(&collector.path("out")).iter().filter(|path| path.ends_with("_SUCCESS")).count() >= 7
    });
    broker.wait_until_read("week", "week");
    assert_eq!(collector.metric("sink_late_events_total"), 0.0);
    collector.drain();
    assert_eq!(lines_in(&collector, "out").len(), 14_000);
}

fn a_gap_is_counted_and_a_broken_record_rejected(broker: &Broker) {
    broker.create("gap", 1);
    let mut collector = Collector::new();
    let producer = broker.producer("gap");
    let own = "r.useFlumeEventFormat=true; r.kafka.consumer.group.id=gap";
    collector.configure(&(reading(broker, "gap", "memory", &local(&collector, "out")) + own));
    collector.start();
    broker.wait_until_read("gap", "gap");
    collector.stop();
    producer.send(vec![record(flume_event("removed")); 25]);
    producer.send([record("not Avro"), record(flume_event("kept"))]);
    broker.remove_before("gap", 25);
    collector.start();
    broker.wait_until_read("gap", "gap");
    assert_eq!(collector.metric("kafka_removed_records_total"), 25.0);
    collector.drain();
    assert_eq!(lines_in(&collector, "out"), ["kept"]);
    let rejects = files_in(collector.home.path()).into_iter().find(|path| path.ends_with("rejects.jsonl")).unwrap();
    let line = std::fs::read_to_string(rejects).unwrap();
    assert!(line.contains("not in Flume's event format") && line.contains(r#""offset":"25""#), "{line}");
}

fn a_sink_rejects_what_the_broker_never_takes(broker: &Broker) {
    broker.create("out", 1);
    let mut collector = Collector::new();
    collector.configure(&format!(
        "r.type=avro; r.bind=127.0.0.1; r.port={}; r.channels=c; c.type=file
         k.type={SINK}; k.channel=c; k.kafka.bootstrap.servers={}; k.kafka.topic=out",
        collector.port, broker.address
    ));
    collector.start();
    let no_topic = event(&[("topic", "no such")], "lost");
    send(collector.port, &[event(&[], "first"), event(&[], vec![b'x'; 30_000]), no_topic, event(&[], "last")]);
    collector.wait_until_delivered();
    wait_for("both rejects", || collector.metric("sink_rejected_events_total") == 2.0);
    let values = BTreeSet::from_iter(broker.read("out").into_iter().map(|own| own.value.unwrap()));
    assert_eq!(values, BTreeSet::from([b"first".to_vec(), b"last".to_vec()]));
}

fn a_channel_with_both_sides_passes_events_on(broker: &Broker) {
    broker.create("flume-channel", 2);
    let mut collector = Collector::new();
    collector.configure(&format!(
        "r.type=avro; r.bind=127.0.0.1; r.port={}; r.channels=c; c.type={CHANNEL}; c.kafka.bootstrap.servers={}
         k.type=hdfs; k.channel=c; k.hdfs.path={}; k.hdfs.fileType=DataStream",
        collector.port,
        broker.address,
        local(&collector, "out/%{b}")
    ));
    collector.start();
    collector.wait_for_log("listening on");
    send(collector.port, &[event(&[("b", "x")], "through Kafka")]);
    assert_eq!(broker.count("flume-channel"), 1);
    broker.wait_until_read("flume", "flume-channel");
    collector.drain();
    assert_eq!(lines_in(&collector, "out/x"), ["through Kafka"]);
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn a_full_channel_pauses_a_hundred_partitions_within_the_memory_bound() {
    let broker = Broker::new().up("", "");
    broker.create("t", 100);
    let producer = broker.producer("t");
    for _ in 0..30 {
        producer.send((0..10_000).map(|number| Record { partition: Some(number % 100), ..record(vec![b'x'; 1000]) }));
    }
    let mut collector = Collector::new();
    // A file stands where the directory should be, so the sink takes nothing.
    std::fs::write(collector.path("out"), "").unwrap();
    let own = "c.maxJournalBytes=50000000; c.keep-alive=600; r.kafka.consumer.session.timeout.ms=3000; r.kafka.consumer.heartbeat.interval.ms=300
               r.kafka.consumer.max.poll.interval.ms=3000";
    collector.configure(&(reading(&broker, "t", "file", &local(&collector, "out/t")) + own));
    collector.start();
    collector.wait_for_log("fetching is paused");
    // Time itself is the condition here: a member that does not poll would have left by now.
    std::thread::sleep(Duration::from_secs(5));
    assert!(collector.metric("kafka_lag_records") > 200_000.0 && collector.metric("kafka_lag_seconds") > 0.0);
    std::fs::remove_file(collector.path("out")).unwrap();
    broker.wait_until_read("flume", "t");
    assert_eq!(collector.metric("kafka_rebalances_total"), 1.0);
    let peak = collector.peak_mib();
    println!("{peak:.0} MiB with 100 partitions");
    collector.drain();
    let bytes: u64 = files_in(&collector.path("out")).iter().map(|path| path.metadata().unwrap().len()).sum();
    assert!(bytes == 300_000 * 1001 && peak < 128.0, "{bytes} bytes in {peak} MiB");
}

#[test]
#[ignore = "needs Java and Kerberos: tests/second-tier"]
fn logins_and_tls_come_from_the_settings_of_java() {
    let mut home = Hdfs::new(0, 0);
    let mut broker = Broker::new();
    let kdc = Kdc::start(&mut home, 3600);
    let dir = home.dir.path().display();
    for line in [
        "-genkeypair -keyalg RSA -dname CN=localhost -ext san=dns:localhost -keystore keys.p12",
        "-exportcert -keystore keys.p12 -file own.der",
        "-importcert -noprompt -file own.der -storetype JKS -keystore trust.jks",
    ] {
        output(
            Command::new("keytool").args(line.split(' ')).args(["-storepass", "store-secret"]).current_dir(&home.dir),
        );
    }
    let sasl = free_port();
    let tls = free_port();
    let both = free_port();
    let scram = "org.apache.kafka.common.security.scram.ScramLoginModule required";
    let plain = "org.apache.kafka.common.security.plain.PlainLoginModule required";
    let kerberos = format!(
        r#"com.sun.security.auth.module.Krb5LoginModule required useKeyTab=true storeKey=true keyTab="{dir}/kafka.keytab""#
    );
    broker.variables = home.variables.clone();
    let broker = broker.up(
        &format!(",SASL_PLAINTEXT://127.0.0.1:{sasl},SSL://localhost:{tls},SASL_SSL://localhost:{both}"),
        &format!(
            r#"listener.name.sasl_plaintext.sasl.enabled.mechanisms=SCRAM-SHA-512,PLAIN
            listener.name.sasl_plaintext.scram-sha-512.sasl.jaas.config={scram};
            listener.name.sasl_plaintext.plain.sasl.jaas.config={plain} user_lab="lab-secret";
            listener.name.sasl_ssl.gssapi.sasl.jaas.config={kerberos} principal="kafka/localhost@LAB";
            sasl.kerberos.service.name=kafka
            ssl.client.auth=required
            ssl.keystore.location={dir}/keys.p12
            ssl.keystore.type=PKCS12
            ssl.keystore.password=store-secret
            ssl.truststore.location={dir}/trust.jks"#
        ),
    );
    broker.create("t", 1);
    broker.producer("t").send([record("secured")]);
    let trust = format!("ssl.truststore.location={dir}/trust.jks|ssl.truststore.password=store-secret");
    let mutual = format!(
        "security.protocol=SSL|{trust}|ssl.keystore.location={dir}/keys.p12|ssl.keystore.password=store-secret"
    );
    // The short form ends a setting at a semicolon, so that one is written as an escape.
    let login = |mechanism: &str, module: &str, password: &str| {
        format!(
            r#"security.protocol=SASL_PLAINTEXT|sasl.mechanism={mechanism}|sasl.jaas.config={module} username="lab" password="{password}"\u003b"#
        )
    };
    let cases = [
        (format!("127.0.0.1:{sasl}"), login("SCRAM-SHA-512", scram, "lab-secret"), None),
        (format!("127.0.0.1:{sasl}"), login("PLAIN", plain, "lab-secret"), None),
        (format!("127.0.0.1:{sasl}"), login("PLAIN", plain, "wrong-secret"), Some("Invalid username or password")),
        (format!("localhost:{tls}"), mutual.clone(), None),
        (format!("127.0.0.1:{tls}"), mutual, Some("certificate verify failed")),
        (
            format!("localhost:{both}"),
            format!("security.protocol=SASL_SSL|{trust}|sasl.kerberos.service.name=kafka"),
            None,
        ),
    ];
    for (group, (servers, keys, refusal)) in cases.into_iter().enumerate() {
        let mut collector = Collector::new();
        let jaas = collector.path("jaas.conf");
        std::fs::write(&jaas, format!("KafkaClient {{\n  {kerberos}\n  principal=\"reader@LAB\";\n}};\n")).unwrap();
        collector.variables.extend([
            ("KRB5_CONFIG", kdc.conf.clone().into()),
            ("KRB5CCNAME", collector.path("tickets").into()),
            ("JAVA_OPTS", format!("-Djava.security.auth.login.config={}", jaas.display()).into()),
        ]);
        let keys: String = keys.split('|').map(|setting| format!("r.kafka.consumer.{setting}\n")).collect();
        let own = format!("{keys}r.kafka.bootstrap.servers={servers}; r.kafka.consumer.group.id={group}");
        collector.configure(&(reading(&broker, "t", "file", &local(&collector, "out")) + &own));
        let checked = collector.command("check -f flume.conf --connect").output().unwrap();
        let said = String::from_utf8([checked.stdout, checked.stderr].concat()).unwrap();
        assert!(said.contains(refusal.unwrap_or("finds t (1 partition")) && !said.contains("-secret"), "{keys}{said}");
        assert_eq!(checked.status.success(), refusal.is_none(), "{said}");
        if refusal.is_none() {
            collector.start();
            broker.wait_until_read(&group.to_string(), "t");
            collector.drain();
            assert!(lines_in(&collector, "out") == ["secured"] && !collector.log().contains("-secret"));
        }
    }
}
