//! Hadoop's own readers of XML and of Avro as the judges of ours, and an old release of HDFS.

use std::time::Duration;

use crate::faults::{kills, running, wait_for_more};
use crate::support::collector::Collector;
use crate::support::hdfs::Hdfs;
use crate::support::java::{HDFS, HDFS_2_7, jars, java};
use crate::support::router::Router;
use crate::support::sender::{Load, assert_exact, event, send};
use crate::support::{output, repository, try_for, usual, wait_for};

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn rejects_in_hdfs_are_for_their_owner_alone_and_are_retried_from_there() {
    let hdfs = Hdfs::new(1, 1).up("");
    let mut collector = hdfs.collector();
    collector.configure(&(usual(collector.port, "file", "/t/%Y") + "c.rejects.path=/bad; c.rejects.rollInterval=1"));
    collector.start();
    send(collector.port, &[event(&[], "no time")]);
    wait_for("the reject in HDFS", || collector.run("rejects").contains("/bad: 1 event(s)"));
    wait_for("its final name", || hdfs.list("/bad")[0]["pathSuffix"].as_str().unwrap().ends_with(".jsonl"));
    assert_eq!(hdfs.list("/bad")[0]["permission"], "600");
    assert!(collector.run("rejects --retry --header timestamp=1").contains("0 rejected again"));
    collector.drain();
    assert_eq!(collector.run("cat /t"), "no time\n");
    assert!(hdfs.list("/bad").is_empty());
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn the_xml_means_what_it_means_to_hadoops_configuration() {
    let mut collector = Collector::new();
    let dir = collector.home.path().display().to_string();
    let variables = [("SET", "5"), ("EMPTY", "")];
    collector.variables.extend(variables.map(|(name, value)| (name, value.into())));
    collector.configure(&usual(collector.port, "memory", "file:out"));
    // `[key=value]` stands for a property.
    let write = |name: &str, body: &str| {
        let body = regex::Regex::new(r"\[([a-zA-Z.-]+)=([^\]]*)\]")
            .unwrap()
            .replace_all(body, "<property><name>$1</name><value>$2</value></property>");
        let xml = format!(
            "<?xml version=\"1.0\"?>\r\n<configuration xmlns:xi=\"http://www.w3.org/2001/XInclude\">{body}</configuration>"
        );
        std::fs::write(collector.path(name), xml).unwrap();
    };
    write("more.xml", "[fs.defaultFS=hdfs://more:1][dfs.replication=7]");
    for (core, hdfs) in [
        ("[fs.defaultFS=hdfs://new:1][fs.default.name=hdfs://old:2]", "[dfs.blocksize=1m][dfs.block.size=2G]"),
        (
            "[fs.default.name=old:2][dfs.umaskmode=007]",
            "[fs.defaultFS=\n  new:1 ][fs.permissions.umask-mode=u=rwx,g=rx,o=]",
        ),
        (
            "[fs.defaultFS=local][dfs.encryption.key.provider.uri=kms://http@k:1/kms]",
            "[dfs.replication=0x10][dfs.blocksize=]",
        ),
        (
            "<xi:include href='more.xml'><xi:fallback>[fs.defaultFS=hdfs://fallback:1]</xi:fallback></xi:include>",
            "<xi:include href='absent.xml'><xi:fallback>[dfs.blocksize=9k]</xi:fallback></xi:include>",
        ),
        (
            &*format!("<xi:include href='file://{dir}/more.xml'/>"),
            "<xi:include href='file:///absent.xml'><xi:fallback/></xi:include>",
        ),
        (
            "[fs.defaultFS=hdfs://h${env.EMPTY-a}${env.EMPTY:-b}${env.UNSET-c}${env.UNSET:-d}${given}:${env.SET-9}]",
            "[n=SET][given=no][dfs.replication=${env.${n}}][dfs.block.size=${dfs.replication}<!-- a note -->0m]",
        ),
        (
            "<property><name> fs.default.name </name><value>hdfs://a:1</value><final>true</final></property>\
            <property name='dfs.replication' value='2' final='true'/>",
            "[fs.defaultFS=hdfs://b:1]<configuration>[dfs.replication=4][dfs.blocksize=512]</configuration>",
        ),
    ] {
        write("core-site.xml", core);
        write("hdfs-site.xml", hdfs);
        let mut hadoop = java(&format!("{dir}:{}", jars(HDFS)), true);
        let expected = output(hadoop.envs(variables).arg("-Dgiven=yes").arg(repository("tests/lab/Conf.java")));
        let json: serde_json::Value =
            serde_json::from_str(&collector.run("check -f flume.conf -c . -Dgiven=yes --json")).unwrap();
        let ours = ["default_fs", "replication", "block_size", "umask", "kms"]
            .map(|key| json["hadoop"][key].to_string().replace('"', ""));
        assert_eq!(ours.join(" "), expected, "{core}\n{hdfs}");
    }
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn hadoop_2_7_ends_exact_and_java_reads_the_schemas_that_it_writes() {
    let mut hdfs = Hdfs::new(1, 1);
    hdfs.release = HDFS_2_7;
    let hdfs = hdfs.up("");
    kills(&hdfs, "file", "/t", "", 3, Duration::from_millis(10));

    let mut collector =
        running(&hdfs, "memory", "/avro", "k.serializer=org.apache.flume.sink.hdfs.AvroEventSerializer$Builder");
    let schema = r#"/* an order */ {"type":"record","name":"Order","namespace":"org.example.Shop$","fields":[
        {"name":"页面","type":"string"}, // where it was made
        {"name":"price","type":"float"}]}"#;
    send(
        collector.port,
        &[event(&[("flume.avro.schema.literal", schema)], [&b"\x02a"[..], &f32::NAN.to_le_bytes()].concat())],
    );
    collector.drain();
    assert_eq!(hdfs.dump("/avro")[0].records[1], r#"{"页面": "a", "price": "NaN"}"#);
    assert_eq!(collector.run("cat /avro"), "{\"页面\":\"a\",\"price\":\"NaN\"}\n");
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn a_slow_lease_recovery_ends_on_hadoop_2_7() {
    let mut hdfs = Hdfs::new(1, 2);
    hdfs.release = HDFS_2_7;
    // The recovery waits this long for the frozen DataNode.
    let hdfs = hdfs.up("dfs.client.socket-timeout=7000");
    let mut collector = running(&hdfs, "file", "/t", "");
    send(collector.port, &[event(&[("b", "0")], "synced")]);
    collector.wait_until_delivered();
    // The ledger on disk must have the sync too, or the next start would only delete the file.
    std::thread::sleep(Duration::from_secs(2));
    collector.kill();
    hdfs.daemons["dn1"].freeze();
    collector.start();
    assert!(try_for(Duration::from_secs(120), || !collector.run("status").contains("FlumeData")));
    hdfs.daemons["dn1"].signal(rustix::process::Signal::CONT);
    assert_eq!(collector.run("cat /t"), "synced\n");
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn kills_end_exact_behind_a_router_that_spreads_a_directory() {
    let router = Router::up();
    let mut collector = router.services[0].collector();
    // The files are busy, so most of them hold more than their safe part at a kill, and are replaced by a copy.
    let busy = "k.hdfs.fileType=CompressedStream; k.hdfs.codeC=lzop";
    collector.configure(&(usual(collector.port, "file", &format!("{}/%{{b}}", router.url)) + busy));
    collector.start();
    let load = Load::gentle(collector.port, 8);
    for _ in 0..2 {
        wait_for_more(&collector, "sink_stored_events_total");
        load.wait_for_more(2000);
        collector.kill();
        collector.start();
    }
    let tally = load.finish();
    collector.drain();
    // Each name service is read by itself, as the Router shows only one of two files with the same name.
    let mut lines = String::new();
    for service in &router.services {
        let listing = service.tool("FsShell -ls -R /spread");
        assert!(!listing.contains(".tmp") && !listing.contains("/.millpond"), "{listing}");
        let own = collector.run(&format!("cat {}/spread", service.url()));
        assert!(!own.is_empty(), "the Router has spread the files");
        lines += &own;
    }
    assert_exact(&[tally], lines.lines());

    let merging = "k.partition.marker=_SUCCESS; k.partition.merge=true";
    collector.configure(&(usual(collector.port, "file", &format!("{}/%Y%m%d", router.url)) + merging));
    let check = String::from_utf8(collector.command("check -f flume.conf --connect").output().unwrap().stdout).unwrap();
    assert!(check.contains("merging fails") || check.contains("exists twice"), "{check}");
    collector.configure(&usual(collector.port, "file", &format!("{}/%{{b}}", router.url)));
    let merge = collector.command(&format!("merge {} -f flume.conf --apply", router.url)).output().unwrap();
    assert!(String::from_utf8_lossy(&merge.stdout).contains("a Router spreads it"), "{merge:?}");
}
