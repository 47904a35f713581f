//! Complete partitions in a real Hive metastore.

use crate::support::hdfs::Hdfs;
use crate::support::metastore::Metastore;
use crate::support::secured::Kdc;
use crate::support::sender::{BATCH, Tally, assert_exact, event, numbered, send};
use crate::support::{now_ms, repository, usual, wait_for};

const HOUR_MS: i64 = 3_600_000;
const TABLES: [&str; 2] = ["clicks", "orders"];

/// It runs `examples/hive-partitions.conf`.
#[test]
#[ignore = "needs Java: tests/second-tier"]
fn two_collectors_that_are_killed_in_turn_fill_an_hourly_warehouse() {
    let hdfs = Hdfs::new(1, 1).up("");
    let mut metastore = Metastore::new(&hdfs, "");
    metastore.tool(&format!("create {}/warehouse clicks", hdfs.url()));
    let example = std::fs::read_to_string(repository("examples/hive-partitions.conf")).unwrap();
    let runs = hdfs.path("runs");
    let mut collectors = [0, 1].map(|_| {
        let collector = hdfs.collector();
        std::fs::write(
            collector.path("hook"),
            format!("echo \"$1 $MILLPOND_REASON $MILLPOND_EVENTS\" >>{}", runs.display()),
        )
        .unwrap();
        let text = example
            .replace("hdfs://namenode", &hdfs.url())
            .replace("hive:9083", &format!("127.0.0.1:{}", metastore.port))
            .replace("/var/lib/millpond", ".");
        let keys = ["delay=0", "quiet=10", "command=sh hook"]
            .map(|key| format!("a1.sinks.warehouse.partition.{key}\n"))
            .concat();
        let own = format!(
            "a1.sources.agents.bind=127.0.0.1\na1.sources.agents.port={}\na1.sinks.warehouse.hdfs.rollCount=120\n",
            collector.port
        );
        std::fs::write(collector.path("flume.conf"), text + &keys + &own).unwrap();
        collector
    });
    let check =
        String::from_utf8(collectors[0].command("check -f flume.conf --connect").output().unwrap().stdout).unwrap();
    assert!(check.contains("table logs.clicks has the keys") && check.contains("has no table logs.orders"), "{check}");

    let hours = [3, 2].map(|ago| (now_ms() / HOUR_MS - ago) * HOUR_MS);
    let mut tally = Tally::default();
    collectors.iter_mut().for_each(|collector| collector.start());
    for round in 0..8 {
        for (host, collector) in ["web1", "web2"].into_iter().zip(&collectors) {
            let first = tally.batches.len() as u64 * BATCH;
            let events = (first..first + BATCH).map(|number| {
                let time = (hours[round / 4] + number as i64).to_string();
                event(
                    &[("host", host), ("table", TABLES[number as usize % 2]), ("time", &time)],
                    numbered(number, 1).body,
                )
            });
            send(collector.port, &events.collect::<Vec<_>>());
            tally.batches.push(Some(true));
        }
        if round % 3 != 0 {
            collectors[round % 2].wait_until_delivered();
        }
        collectors[round % 2].kill();
        collectors[round % 2].start();
    }
    // The second sender is awaited at the second collector, and passes at the first.
    let pass = |host| {
        send(
            collectors[0].port,
            &[event(&[("host", host), ("table", "clicks"), ("time", &now_ms().to_string())], "now")],
        )
    };
    pass("web1");
    wait_for("the first hour", || collectors[0].run("partitions -f flume.conf").contains("waits for sender web2"));
    pass("web2");

    let directories = |table: &str| {
        hours.map(|ms| {
            format!(
                "{}/warehouse/{table}/{}",
                hdfs.url(),
                chrono::DateTime::from_timestamp_millis(ms).unwrap().format("ds=%Y-%m-%d/hour=%H")
            )
        })
    };
    let runs_of = |directory: &String| {
        std::fs::read_to_string(&runs)
            .unwrap_or_default()
            .lines()
            .filter_map(|line| line.strip_prefix(directory))
            .collect::<String>()
    };
    let shows = |words: &str| collectors.iter().any(|collector| collector.run("status").contains(words));
    wait_for("one table to flow, and the other to be shown", || {
        directories("clicks").iter().all(|one| !runs_of(one).is_empty()) && shows("no table logs.orders")
    });
    metastore.daemon = None;
    wait_for("the outage to be shown", || shows("cannot be used"));
    metastore.start();
    metastore.tool(&format!("create {}/warehouse orders", hdfs.url()));
    wait_for("the other table", || directories("orders").iter().all(|one| !runs_of(one).is_empty()));

    let listed = metastore.tool("list clicks orders");
    let all = TABLES.map(directories).concat();
    for directory in &all {
        let values = directory.split_once("ds=").unwrap().1.replace("/hour=", ", ");
        assert!(
            listed.contains(&format!(" [{values}] {directory} org.apache.hadoop.mapred.TextInputFormat\n")),
            "{listed}"
        );
    }
    collectors.iter_mut().for_each(|collector| collector.drain());
    all.iter().for_each(|directory| assert_eq!(runs_of(directory), " complete 400"));
    assert_eq!(collectors[0].run(&format!("verify --deep {}", all.join(" "))).matches(": 400 events\n").count(), 4);
    assert_exact(&[tally], collectors[0].run(&format!("cat {}", all.join(" "))).lines());
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn a_metastore_that_demands_kerberos_gets_partitions_with_hives_escapes() {
    for protection in ["authentication", "privacy"] {
        let mut hdfs = Hdfs::new(1, 1);
        let kdc = Kdc::start(&mut hdfs, 600);
        hdfs.configure(&format!("{} hadoop.rpc.protection={protection} fs.defaultFS=file:///", kdc.settings));
        let site = format!(
            "hive.metastore.sasl.enabled=true hive.metastore.kerberos.principal=hdfs/localhost@LAB hive.metastore.kerberos.keytab.file={}",
            hdfs.path("hdfs.keytab").display()
        );
        let metastore = Metastore::new(&hdfs, &site);
        let root = format!("file:{}", hdfs.path("warehouse").display());
        metastore.tool(&format!("create {root} clicks"));

        let mut collector = hdfs.collector();
        collector.variables.push(("KRB5_CONFIG", kdc.conf.clone().into()));
        let sink = usual(collector.port, "memory", &format!("{root}/clicks/ds=%Y%m%d/hour=%H%%3A00"))
            + "k.partition.table=logs.clicks; k.partition.delay=0; k.partition.quiet=1;";
        collector.configure(&sink);
        let refused =
            String::from_utf8(collector.command("check -f flume.conf --connect").output().unwrap().stdout).unwrap();
        assert!(refused.contains("error: table logs.clicks") && refused.contains("Kerberos: "), "{refused}");
        collector.configure(&format!("{sink} k.partition.metastorePrincipal=hdfs/_HOST@LAB; k.hdfs.kerberosPrincipal=flume/_HOST@LAB; k.hdfs.kerberosKeytab={}", hdfs.path("flume.keytab").display()));
        collector.run("check -f flume.conf --connect");
        collector.start();
        send(collector.port, &[event(&[("timestamp", "1709622489123")], "x")]);
        collector.wait_for_log("a partition is complete");
        wait_for("the metastore's answer", || collector.metric("partition_unannounced_directories") == 0.0);
        let listed = metastore.tool("list clicks");
        assert!(
            collector.run(&format!("mark -f flume.conf --again {root}")).contains("is complete: table logs.clicks"),
            "it is safe to repeat"
        );
        assert!(
            listed.contains(&format!("clicks [20240305, 07:00] {root}/clicks/ds=20240305/hour=07%3A00 ")),
            "{listed}"
        );
    }
}
