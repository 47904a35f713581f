//! Millpond as a sender: to real Flume, and from a log that real `logrotate` turns over to real HDFS.

use std::fs;
use std::io::Write;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::support::collector::Collector;
use crate::support::hdfs::Hdfs;
use crate::support::java::{FLUME_1_9, FLUME_1_11, Flume, jars, keystore, total};
use crate::support::{append, files_in, free_port, numbered_lines, output, usual, wait_for};

const LINES: u64 = 20_000;

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn the_avro_sink_reaches_flume_1_9_and_1_11_over_every_wire() {
    let wires =
        [("plain", "none", false), ("deflate", "deflate", false), ("tls", "none", true), ("both", "deflate", true)];
    for release in [FLUME_1_9, FLUME_1_11] {
        let mut sender = Collector::new();
        let store = sender.path("key.jks");
        keystore(&store, "JKS");
        let mut ours =
            "r.type=TAILDIR; r.filegroups=f; r.filegroups.f=app.log; r.channels=cplain cdeflate ctls cboth\n"
                .to_owned();
        let mut theirs = String::new();
        for (name, compression, tls) in wires {
            let out = sender.path(name);
            fs::create_dir(&out).unwrap();
            let wire = format!("port={}; #.compression-type={compression}; #.ssl={tls}", free_port());
            let own = format!(
                "c~.type=memory; c~.capacity=100000; k~.type=avro; k~.channel=c~; k~.hostname=127.0.0.1; k~.batch-size=300
                 k~.truststore=key.jks; k~.truststore-password=secret; k~.{wire}\n"
            );
            ours += &own.replace('#', "k~").replace('~', name);
            // The small channel refuses a batch now and then, and any that is above batch-size.
            let own = format!(
                "r~.type=avro; r~.bind=127.0.0.1; r~.channels=c~; r~.keystore={}; r~.keystore-password=secret; r~.{wire}
                 c~.type=memory; c~.capacity=3000; c~.transactionCapacity=300; c~.keep-alive=0
                 k~.type=file_roll; k~.channel=c~; k~.sink.directory={}; k~.sink.rollInterval=0\n",
                store.display(),
                out.display()
            );
            theirs += &own.replace('#', "r~").replace('~', name);
        }
        append(&sender.path("app.log"), numbered_lines(0..LINES));
        sender.configure(&ours);
        sender.start();
        wait_for("the outage to show", || {
            sender.metric("sink_paused") == 4.0 && sender.metric("source_accepted_events_total") == LINES as f64
        });
        let mut flume = Flume::start(&jars(release), &theirs, &[]);
        sender.wait_until_delivered();
        assert!(sender.run("status").contains("(Flume, at least once): 20,000 events sent"));
        wait_for("Flume to write", || total(&flume.metrics(), "SINK", "EventDrainSuccessCount") == 4 * LINES);
        flume.daemon.kill();
        for (name, ..) in wires {
            let stored: String =
                files_in(&sender.path(name)).iter().map(|path| fs::read_to_string(path).unwrap()).collect();
            assert!(stored == numbered_lines(0..LINES), "{release}, {name}");
        }
    }
}

#[test]
#[ignore = "needs Java and logrotate: tests/second-tier"]
fn hdfs_has_each_line_once_after_rotations_and_thirty_kills() {
    let hdfs = Hdfs::new(1, 1).up("");
    let mut all = [hdfs.collector(), hdfs.collector(), Collector::new()];
    let mut sinks = "g.sinks=k0 k1; g.processor.type=failover; g.processor.priority.k0=10\n".to_owned();
    keystore(&all[2].path("key.p12"), "PKCS12");
    let store = all[2].path("key.p12").display().to_string();
    let keys = |name: &str| {
        format!("#.ssl=true; #.keystore={store}; #.keystore-password=secret; #.truststore={store}; #.truststore-password=secret\n").replace('#', name)
    };
    for (index, channel) in ["memory", "file"].into_iter().enumerate() {
        let port = all[index].port;
        all[index]
            .configure(&(usual(port, channel, &format!("{}/lines", hdfs.url())) + &keys("r") + "r.client-auth=true"));
        sinks +=
            &format!("k{index}.type=avro; k{index}.channel=c; k{index}.hostname=127.0.0.1; k{index}.port={port}\n");
        sinks += &keys(&format!("k{index}"));
    }
    let logs = all[2].path("logs");
    fs::create_dir(&logs).unwrap();
    all[2].configure(&format!(
        "r.type=TAILDIR; r.filegroups=f; r.filegroups.f=logs/(renamed|copied)[.]log; r.channels=c; c.type=memory; c.capacity=10000000; {sinks}"
    ));
    let [renamed, copied, rules, state] =
        ["logs/renamed.log", "logs/copied.log", "logrotate.conf", "logrotate.state"].map(|name| all[2].path(name));
    let text = format!(
        "rotate 100\nmissingok\n{} {{\ncreate\ncompress\ndelaycompress\n}}\n{} {{\ncopytruncate\n}}\n",
        renamed.display(),
        copied.display()
    );
    fs::write(&rules, text).unwrap();
    all.iter_mut().for_each(Collector::start);
    wait_for("the first look", || all[2].path(".flume/taildir_position.json").exists());

    fs::File::create(&renamed).unwrap();
    let is_over = AtomicBool::new(false);
    // The lines that are written between the copy and the truncation are lost to any reader, so none is written then.
    let is_rotating = std::sync::Mutex::new(());
    let lines = std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let mut lines = 0;
            while !is_over.load(Relaxed) {
                // As a busy program does, it goes on for a while in a log that has been renamed.
                // It leaves the new log's creation to logrotate, which would move a log that it finds there out of sight.
                let Ok(mut file) = fs::File::options().append(true).open(&renamed) else { continue };
                for _ in 0..10 {
                    let log_of_both = is_rotating.try_lock();
                    file.write_all(numbered_lines(lines..lines + 50).as_bytes()).unwrap();
                    lines += 50;
                    if log_of_both.is_ok() {
                        append(&copied, numbered_lines(lines..lines + 50));
                        lines += 50;
                    }
                    drop(log_of_both);
                    std::thread::sleep(Duration::from_millis(2));
                }
            }
            lines
        });
        let _ends_the_writer = SetOnDrop(&is_over);
        let rotate = || {
            let _rotating = is_rotating.lock();
            output(Command::new("logrotate").arg("--force").arg("--state").arg(&state).arg(&rules));
        };
        let mut random = fastrand::Rng::with_seed(30);
        for kill in 0..30 {
            let victim = &mut all[[2, 0, 2, 1, 0][kill % 5]];
            std::thread::sleep(Duration::from_millis(random.u64(100..500)));
            if random.bool() {
                rotate();
                std::thread::sleep(Duration::from_millis(random.u64(..30)));
            }
            victim.kill();
            std::thread::sleep(Duration::from_millis(random.u64(300..600)));
            if random.bool() {
                rotate();
            }
            victim.start();
        }
        is_over.store(true, Relaxed);
        writer.join().unwrap()
    });

    let [first, second, sender] = &mut all;
    let accepted = sender.metric("source_accepted_events_total");
    append(&renamed, numbered_lines(lines..lines + 1));
    wait_for("the last line", || sender.metric("source_accepted_events_total") > accepted);
    std::thread::sleep(Duration::from_secs(2));
    wait_for("all lines", || sender.metric("source_unread_bytes") == 0.0);
    [sender, first, second].into_iter().for_each(Collector::drain);
    let records = hdfs.dump("/lines").into_iter().flat_map(|file| file.records);
    let mut numbers: Vec<u64> = records.map(|record| record.trim_end_matches("\\n").parse().unwrap()).collect();
    numbers.sort_unstable();
    let difference = numbers.iter().zip(0..).find(|(found, expected)| **found != *expected);
    assert!(
        numbers == Vec::from_iter(0..=lines),
        "{} lines for {}; the first difference is {difference:?}",
        numbers.len(),
        lines + 1
    );
    println!("{} lines", numbers.len());
}

#[test]
#[ignore = "needs logrotate: tests/second-tier"]
fn a_log_that_is_written_during_prerotate_is_found_in_its_archive_after_a_kill() {
    let mut agent = Collector::new();
    fs::create_dir(agent.path("logs")).unwrap();
    agent.configure("r.type=TAILDIR; r.filegroups=f; r.filegroups.f=logs/app.log; r.channels=c; c.type=file
         k.type=hdfs; k.channel=c; k.hdfs.path=file:out; k.hdfs.fileType=DataStream; k.hdfs.rollSize=0; k.hdfs.rollCount=0");
    let [log, rules, state, begun, may_go_on] =
        ["logs/app.log", "logrotate.conf", "logrotate.state", "begun", "may-go-on"].map(|name| agent.path(name));
    let script = format!(
        "touch {}; timeout 120 sh -c 'until [ -e {} ]; do sleep 0.1; done'",
        begun.display(),
        may_go_on.display()
    );
    let text = format!("{} {{\nrotate 5\ncopytruncate\ncompress\nprerotate\n{script}\nendscript\n}}\n", log.display());
    fs::write(&rules, text).unwrap();
    agent.start();
    wait_for("the first look", || agent.path(".flume/taildir_position.json").exists());
    append(&log, numbered_lines(0..1000));

    let mut logrotate =
        Command::new("logrotate").arg("--force").arg("--state").arg(&state).arg(&rules).spawn().unwrap();
    wait_for("prerotate", || begun.exists());
    // Some releases of logrotate keep only the whole seconds of a time.
    std::thread::sleep(Duration::from_millis(1100));
    append(&log, numbered_lines(1000..2000));
    let last_read = fs::metadata(&log).unwrap().modified().unwrap();
    wait_for("the lines", || agent.metric("source_accepted_events_total") == 2000.0);
    agent.kill();
    append(&log, numbered_lines(2000..3000));
    fs::write(&may_go_on, "").unwrap();
    assert!(logrotate.wait().unwrap().success());
    let archived = fs::metadata(agent.path("logs/app.log.1.gz")).unwrap().modified().unwrap();
    assert!(archived < last_read, "this logrotate gives an archive the time of its last line");

    agent.start();
    wait_for("the last lines", || agent.metric("source_accepted_events_total") >= 1000.0);
    assert!(agent.run("status --check").contains("nothing needs a person"));
    agent.drain();
    let stored: String = files_in(&agent.path("out")).iter().map(|path| fs::read_to_string(path).unwrap()).collect();
    assert!(stored == numbered_lines(0..3000));
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
