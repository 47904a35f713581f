//! The sources of senders, beside those of real Flume 1.11.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::net::{TcpStream, UdpSocket};
use std::path::Path;
use std::time::{Duration, SystemTime};

use apache_avro::types::Value;

use crate::support::collector::Collector;
use crate::support::java::{FLUME_1_11, Flume, MORPHLINE, TAILDIR, jars, total};
use crate::support::{append, files_in, free_port, numbered_lines, post, try_for, usual, wait_for};

fn class_path() -> String {
    [FLUME_1_11, TAILDIR, MORPHLINE].map(jars).join(":")
}

fn avro_sink(port: u16) -> String {
    format!(
        "c.type=memory; c.capacity=1000000; c.transactionCapacity=1000; k.type=avro; k.channel=c; k.hostname=127.0.0.1; k.port={port}\n"
    )
}

/// It keeps headers and bodies, under `out/<header s>`.
fn receiver() -> Collector {
    let mut collector = Collector::new();
    collector.configure(&(usual(collector.port, "memory", "file:out/%{s}") + "k.serializer=avro_event"));
    collector.start();
    collector
}

fn received(receiver: &Collector, source: &str) -> Vec<serde_json::Value> {
    let files = files_in(&receiver.path("out").join(source));
    let lines: String = files.iter().map(|file| receiver.run(&format!("cat --json {}", file.display()))).collect();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn make_old(path: &Path, minutes: u64) {
    fs::File::open(path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(60 * minutes)).unwrap();
}

fn avro_file(values: std::ops::Range<i64>) -> Vec<u8> {
    let schema = r#"{"type":"record","name":"R","namespace":"n","doc":"d","fields":[{"name":"a","type":"long"},{"name":"b","type":"string"}]}"#;
    let schema = apache_avro::Schema::parse_str(schema).unwrap();
    let mut writer = apache_avro::Writer::with_codec(&schema, Vec::new(), apache_avro::Codec::Snappy).unwrap();
    for number in values {
        writer.append_value(Value::Record(vec![("a".into(), number.into()), ("b".into(), "é".into())])).unwrap();
        writer.flush().unwrap();
    }
    writer.into_inner().unwrap()
}

fn syslog_lines() -> String {
    let today = chrono::Utc::now().format("%b %e");
    format!(
        "<34>{today} 00:14:15 web-1 su[12]: 'su root' failed for é\n\
         <165>1 2003-10-11T22:14:15.003Z host.example.com app - ID47 [x@1 a=\"b\"] text\n\
         <13>1 2024-03-05T07:08:09+02:00 h app: zone\n\
         <13>2024-03-05T07:08:09.123456Z h no version\n\
         <0>{today} 00:00:00 h \n\
         no priority\n\
         <x>bad priority\n"
    )
}

/// The settings of each source without their prefix, by the source's name. `~` stands for its port.
fn sources() -> BTreeMap<&'static str, &'static str> {
    let spool = [
        (
            "rspool",
            "type=spooldir; spoolDir=@/spool; fileHeader=true; basenameHeader=true; deserializer.maxLineLength=10; recursiveDirectorySearch=true; ignorePattern=.*tmp",
        ),
        ("rlatin", "type=spooldir; spoolDir=@/latin; inputCharset=ISO-8859-1; trackingPolicy=tracker_dir"),
        ("ravro", "type=spooldir; spoolDir=@/avro; deserializer=AVRO; deletePolicy=immediate"),
        ("rliteral", "type=spooldir; spoolDir=@/literal; deserializer=AVRO; deserializer.schemaType=LITERAL"),
        (
            "rwhole",
            "type=spooldir; spoolDir=@/whole; deserializer=org.apache.flume.sink.solr.morphline.BlobDeserializer$Builder",
        ),
    ];
    let others = [
        (
            "rtail",
            "type=TAILDIR; positionFile=@/positions; filegroups=f; filegroups.f=@/logs/.*log; headers.f.kind=app; fileHeader=true; byteOffsetHeader=true",
        ),
        ("rexec", "type=exec; command=cat @/logs/a.log @/output; batchTimeout=100"),
        ("rnetcat", "type=netcat; bind=127.0.0.1; port=~; encoding=ISO-8859-1"),
        ("rnetcatudp", "type=netcatudp; bind=127.0.0.1; port=~; remoteAddress=from"),
        ("rjson", "type=http; bind=127.0.0.1; port=~"),
        (
            "rblob",
            "type=http; bind=127.0.0.1; port=~; handler=org.apache.flume.source.http.BLOBHandler; handler.mandatoryParameters=a",
        ),
        ("rsyslog", "type=syslogtcp; host=127.0.0.1; port=~; clientIPHeader=ip; clientHostnameHeader=name"),
        ("rsyslogkeep", "type=syslogtcp; host=127.0.0.1; port=~; keepFields=priority hostname version"),
        ("rsyslogsmall", "type=syslogtcp; host=127.0.0.1; port=~; eventSize=30; keepFields=all"),
        (
            "rsyslogcustom",
            "type=syslogtcp; host=127.0.0.1; port=~; format.regex=<([0-9]+)>()([0-9/]+ [0-9:]+) ([a-z]+) (.*); format.dateFormat=yyyy-MM-dd HH:mm:ss; format.search=/; format.replace=-",
        ),
        ("rsyslogudp", "type=syslogudp; host=127.0.0.1; port=~"),
        ("rmultiport", "type=multiport_syslogtcp; host=127.0.0.1; ports=~; portHeader=port; keepFields=timestamp"),
    ];
    spool.into_iter().chain(others).collect()
}

fn make_files(root: &Path) {
    let _ = fs::remove_dir_all(root);
    let files: [(&str, Vec<u8>); 10] = [
        ("spool/a", "short\r\n\nlonger than ten é characters\nlast".into()),
        ("spool/below/empty", Vec::new()),
        ("spool/skipped.tmp", "no\n".into()),
        ("spool/.hidden", "no\n".into()),
        ("latin/a", b"caf\xe9\n".into()),
        ("avro/a", avro_file(0..3)),
        ("literal/a", avro_file(0..2)),
        ("whole/a", "two\nlines\n".into()),
        ("logs/a.log", "one\r\n\ntwo é\n".into()),
        ("output", "a\rb".into()),
    ];
    for ((name, content), age) in files.iter().zip((1..20).rev()) {
        let path = root.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        make_old(&path, age);
    }
    append(&root.join("logs/other"), "no\n");
}

/// Returns how many events all sources make, with those of the files.
fn send_to(ports: &BTreeMap<&str, u16>, socket: &UdpSocket) -> f64 {
    let over_tcp = |name: &str, bytes: &[u8]| {
        let mut stream = TcpStream::connect(("127.0.0.1", ports[name])).unwrap();
        stream.write_all(bytes).unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        std::io::read_to_string(stream).unwrap()
    };
    assert_eq!(over_tcp("rnetcat", b"caf\xe9\r\n\n"), "OK\nOK\n");
    socket.send_to(b"datagram\n", ("127.0.0.1", ports["rnetcatudp"])).unwrap();
    let events = r#"[{"headers":{"a":"é","n":1.50},"body":"caf\u00e9"},{"headers":{},"body":7}]"#;
    assert_eq!(post(ports["rjson"], "/any", "application/json", events.as_bytes()), 200);
    let utf_16: Vec<_> = events.encode_utf16().flat_map(u16::to_be_bytes).collect();
    assert_eq!(post(ports["rjson"], "/", "application/json; charset=UTF-16", &utf_16), 200);
    assert_eq!(post(ports["rjson"], "/", "application/json", b"[{\"body\":\"a\"},"), 400);
    assert_eq!(post(ports["rblob"], "/?a=x+%C3%A9&a=second&b", "application/octet-stream", b"\xff\n"), 200);
    let lines = syslog_lines();
    for line in lines.split_inclusive('\n') {
        // On one connection, Flume gives a message the priority header of the one before it.
        over_tcp("rsyslog", line.as_bytes());
        over_tcp("rsyslogkeep", line.as_bytes());
        UdpSocket::bind("127.0.0.1:0").unwrap().send_to(line.as_bytes(), ("127.0.0.1", ports["rsyslogudp"])).unwrap();
    }
    over_tcp("rsyslog", b"<13>1 - - no time, no host\n");
    over_tcp("rsyslog", b"<13>no format\n");
    over_tcp("rsyslogsmall", b"<13>1 - h a message that is cut in two\n");
    over_tcp("rsyslogcustom", b"<13>2024/03/05 07:08:09 web custom\n");
    over_tcp("rmultiport", lines.as_bytes());
    let of_files = 7 + 1 + 3 + 2 + 1 + 3 + 5;
    f64::from(of_files + 2 + 1 + 4 + 1 + 7 * 4 + 2 + 2 + 1)
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn the_same_input_gives_the_same_headers_and_bodies_as_in_flume() {
    let home = tempfile::tempdir().unwrap();
    let root = home.path().join("in");
    let ports: BTreeMap<_, _> = sources().into_keys().map(|name| (name, free_port())).collect();
    let mut settings = String::new();
    for (name, own) in sources() {
        let own = format!(
            "{own}; channels=c; interceptors=i; interceptors.i.type=static; interceptors.i.key=s; interceptors.i.value={name}"
        );
        let own = own.replace('~', &ports[name].to_string()).replace('@', &root.display().to_string());
        settings.extend(own.split("; ").map(|setting| format!("{name}.{setting}\n")));
    }
    let is_tcp = |name: &str| sources()[name].contains('~') && !name.contains("udp");
    let tcp_ports: Vec<_> = ports.iter().filter(|(name, _)| is_tcp(name)).map(|(_, port)| *port).collect();
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let run = |receiver: &mut Collector| {
        let is_bound = |name| UdpSocket::bind(("127.0.0.1", ports[name])).is_err();
        let sockets =
            || fs::read_to_string("/proc/net/udp").unwrap() + &fs::read_to_string("/proc/net/udp6").unwrap_or_default();
        wait_for("UDP", || {
            ["rnetcatudp", "rsyslogudp"].iter().all(|name| sockets().contains(&format!(":{:04X} ", ports[name])))
        });
        assert!(is_bound("rsyslogudp"));
        let events = send_to(&ports, &socket);
        try_for(Duration::from_secs(60), || receiver.metric("source_accepted_events_total") >= events);
        wait_for("the spool files", || {
            !root.join("avro/a").exists() && root.join("spool/below/empty.COMPLETED").exists()
        });
        assert_eq!(receiver.metric("source_accepted_events_total"), events);
        receiver.drain();
    };
    let left_files = || {
        Vec::from_iter(
            files_in(&root)
                .into_iter()
                .filter(|path| !path.ends_with(".flumespool-main.meta") && !path.ends_with("positions")),
        )
    };

    make_files(&root);
    let mut of_flume = receiver();
    let flume = Flume::start(&class_path(), &(avro_sink(of_flume.port) + &settings), &tcp_ports);
    run(&mut of_flume);
    drop(flume);
    let left_by_flume = left_files();

    make_files(&root);
    let mut of_millpond = receiver();
    let mut sender = Collector::new();
    sender.configure(&(avro_sink(of_millpond.port) + &settings));
    sender.start();
    wait_for("all sources", || sender.metric("ready") == 1.0);
    run(&mut of_millpond);
    assert_eq!(left_files(), left_by_flume);

    for name in sources().into_keys() {
        let [mut ours, mut theirs] = [&of_millpond, &of_flume].map(|receiver| received(receiver, name));
        for event in ours.iter_mut().chain(&mut theirs) {
            let headers = event["headers"].as_object_mut().unwrap();
            if let Some(schema) = headers.get_mut("flume.avro.schema.literal") {
                *schema = serde_json::from_str(schema.as_str().unwrap()).unwrap();
            }
            // Flume gives an invalid message these two from the message before.
            if name.starts_with("rsyslog")
                && headers.get("flume.syslog.status").is_some_and(|status| status == "Invalid")
            {
                headers.retain(|name, _| !["priority", "version"].contains(&name.as_str()));
            }
        }
        assert!(!ours.is_empty() && ours.len() == theirs.len(), "{name}: {ours:#?} {theirs:#?}");
        let differing: Vec<_> = ours.iter().filter(|event| !theirs.contains(event)).collect();
        assert!(
            differing.is_empty() && (ours == theirs || name.contains("syslog")),
            "{name}: {differing:#?} {theirs:#?}"
        );
    }
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn millpond_and_flume_take_over_each_others_positions() {
    let mut receiver = Collector::new();
    receiver.configure(&usual(receiver.port, "memory", "file:out"));
    receiver.start();
    let mut sender = Collector::new();
    let [log, spool, positions] = ["app.log", "spool", "positions.json"].map(|name| sender.path(name));
    fs::create_dir(&spool).unwrap();
    let settings = |port: u16, capacity: u32| {
        avro_sink(port)
            + &format!(
                "r.type=TAILDIR; r.channels=c; r.filegroups=f; r.filegroups.f={}; r.positionFile={}; r.maxBackoffSleep=100
                 rs.type=spooldir; rs.channels=cs; rs.spoolDir={}; cs.type=file; cs.capacity={capacity}; cs.transactionCapacity=100
                 cs.dataDirs={3}/data; cs.checkpointDir={3}/checkpoint; cs.minimumRequiredSpace=1; cs.keep-alive=1\n",
                log.display(),
                positions.display(),
                spool.display(),
                sender.home.path().display(),
            )
    };
    let stuck = settings(receiver.port, 1000);
    let flowing = settings(receiver.port, 1_000_000)
        + &format!("ks.type=avro; ks.channel=cs; ks.hostname=127.0.0.1; ks.port={}", receiver.port);
    let wait_for_lines =
        |lines: u64| wait_for("the lines", || receiver.metric("source_accepted_events_total") >= lines as f64);
    append(&spool.join("a"), numbered_lines(400..100_000));
    make_old(&spool.join("a"), 1);

    // The spool file's channel has no sink, so each program stops inside that file.
    append(&log, numbered_lines(0..100));
    let mut flume = Flume::start(&class_path(), &stuck, &[]);
    wait_for_lines(100);
    wait_for("a full channel", || total(&flume.metrics(), "CHANNEL.cs", "ChannelSize") == 1000);
    flume.daemon.terminate();

    append(&log, numbered_lines(100..150));
    fs::rename(&log, sender.path("app.log.1")).unwrap();
    append(&log, numbered_lines(150..200));
    sender.configure(&settings_with_room(&stuck));
    sender.run("import -f flume.conf --apply");
    sender.start();
    wait_for_lines(200);
    wait_for("a full channel", || sender.metric("source_refused_batches_total") > 0.0);
    sender.stop();
    assert!(spool.join("a").exists());

    append(&log, numbered_lines(200..300));
    let mut flume = Flume::start(
        &class_path(),
        &flowing.replace("/data", "/new-data").replace("/checkpoint", "/new-checkpoint"),
        &[],
    );
    wait_for("Flume to send the rest", || {
        let metrics = flume.metrics();
        spool.join("a.COMPLETED").exists()
            && total(&metrics, "SINK.k", "EventDrainSuccessCount") == total(&metrics, "SOURCE", "EventAcceptedCount")
            && total(&metrics, "SOURCE.r", "EventAcceptedCount") - total(&metrics, "SOURCE.rs", "EventAcceptedCount")
                == 100
    });
    flume.daemon.terminate();

    append(&log, numbered_lines(300..400));
    sender.configure(&flowing);
    sender.start();
    wait_for_lines(100_000);
    sender.drain();
    receiver.drain();
    let stored: String = files_in(&receiver.path("out")).iter().map(|path| fs::read_to_string(path).unwrap()).collect();
    let mut numbers: Vec<u64> = stored.lines().map(|line| line.parse().unwrap()).collect();
    numbers.sort_unstable();
    assert!(numbers == Vec::from_iter(0..100_000), "{} lines", numbers.len());
}

/// The imported events alone fill the channel otherwise.
fn settings_with_room(settings: &str) -> String {
    settings.replace("cs.capacity=1000;", "cs.capacity=2000;")
}
