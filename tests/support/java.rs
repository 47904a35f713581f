//! Jars from Maven Central, and real Flume.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::{Daemon, fetched, free_port, http, listens, output, properties, wait_for};

pub const HDFS: &str = "hdfs";
pub const HDFS_2_7: &str = "hdfs-2.7";
pub const FLUME_1_11: &str = "flume-1.11";
pub const FLUME_1_9: &str = "flume-1.9";
/// What Flume 1.11 needs on top of its own set for the TAILDIR source.
pub const TAILDIR: &str = "flume-taildir";
pub const FLUME_KAFKA: &str = "flume-kafka";
pub const KAFKA: &str = "kafka";
pub const KAFKA_2_0: &str = "kafka-2.0";
pub const METASTORE: &str = "metastore";
pub const HIVE: &str = "hive";
/// What Hive needs on top of its own set to run a job.
pub const HIVE_JOBS: &str = "hive-jobs";
pub const HIVE_2_3: &str = "hive-2.3";
pub const HIVE_3_1: &str = "hive-3.1";
pub const KMS: &str = "kms";
pub const ROUTER: &str = "router";
pub const MORPHLINE: &str = "morphline";

fn coordinates(set: &str) -> &'static str {
    match set {
        // The daemons need their web pages, which only the jar of tests has.
        HDFS => {
            "org.apache.hadoop:hadoop-hdfs:3.4.1 org.apache.hadoop:hadoop-hdfs:3.4.1:tests org.apache.hadoop:hadoop-hdfs-client:3.4.1 \
             org.apache.hadoop:hadoop-common:3.4.1 org.lz4:lz4-java:1.8.0"
        }
        HDFS_2_7 => {
            "org.apache.hadoop:hadoop-hdfs:2.7.7 org.apache.hadoop:hadoop-hdfs:2.7.7:tests org.apache.hadoop:hadoop-common:2.7.7"
        }
        FLUME_1_11 => {
            "org.apache.flume:flume-ng-node:1.11.0 org.apache.flume.flume-ng-sinks:flume-hdfs-sink:1.11.0 io.netty:netty-buffer:4.1.72.Final \
             io.netty:netty-handler:4.1.72.Final org.apache.hadoop:hadoop-client-api:3.4.1 org.apache.hadoop:hadoop-client-runtime:3.4.1 \
             org.lz4:lz4-java:1.8.0 org.slf4j:slf4j-simple:1.7.36"
        }
        FLUME_1_9 => "org.apache.flume:flume-ng-node:1.9.0 org.slf4j:slf4j-simple:1.7.36",
        TAILDIR => "org.apache.flume.flume-ng-sources:flume-taildir-source:1.11.0",
        FLUME_KAFKA => {
            "org.apache.flume:flume-ng-node:1.11.0 org.apache.flume.flume-ng-sources:flume-kafka-source:1.11.0 \
             org.apache.flume.flume-ng-channels:flume-kafka-channel:1.11.0 org.apache.flume.flume-ng-sinks:flume-ng-kafka-sink:1.11.0"
        }
        KAFKA => "org.apache.kafka:kafka_2.13:3.9.1 org.slf4j:slf4j-simple:1.7.36",
        // Its own ZooKeeper client does not run on Java 14 and later.
        KAFKA_2_0 => {
            "org.apache.kafka:kafka_2.12:2.0.1 org.apache.zookeeper:zookeeper:3.4.10 org.slf4j:slf4j-simple:1.7.36"
        }
        METASTORE => {
            "org.apache.hive:hive-standalone-metastore-server:4.0.1 org.apache.derby:derby:10.14.2.0 \
             org.apache.hadoop:hadoop-common:3.3.6 org.apache.hadoop:hadoop-hdfs:3.3.6 \
             org.apache.hadoop:hadoop-hdfs-client:3.3.6 org.apache.hadoop:hadoop-mapreduce-client-core:3.3.6"
        }
        HIVE => "org.apache.hive:hive-exec:4.0.1",
        HIVE_JOBS => {
            "org.apache.hive:hive-metastore:4.0.1 org.apache.hadoop:hadoop-mapreduce-client-common:3.3.6 \
             org.apache.tez:tez-api:0.10.4 org.apache.tez:tez-mapreduce:0.10.4 org.apache.tez:tez-dag:0.10.4 \
             org.lz4:lz4-java:1.8.0 org.tukaani:xz:1.9 com.github.luben:zstd-jni:1.5.5-11"
        }
        HIVE_2_3 => "org.apache.hive:hive-exec:2.3.9",
        HIVE_3_1 => "org.apache.hive:hive-exec:3.1.3",
        ROUTER => "org.apache.hadoop:hadoop-hdfs-rbf:3.4.1 org.apache.hadoop:hadoop-federation-balance:3.4.1",
        KMS => {
            "org.apache.hadoop:hadoop-kms:3.4.1 org.slf4j:jul-to-slf4j:1.7.36 io.dropwizard.metrics:metrics-core:3.2.4"
        }
        _ => {
            "org.apache.flume.flume-ng-sinks:flume-ng-morphline-solr-sink:1.11.0 org.kitesdk:kite-morphlines-core:1.0.0"
        }
    }
}

/// A class path entry for the set, which is fetched at its first use.
pub fn jars(set: &str) -> String {
    let dir = fetched(set, coordinates(set), |dir| {
        // Of these, only the jars themselves are needed.
        let alone = if [TAILDIR, KMS, MORPHLINE, HIVE_JOBS, HIVE_2_3, HIVE_3_1].contains(&set) {
            "<exclusions><exclusion><groupId>*</groupId><artifactId>*</artifactId></exclusion></exclusions>"
        } else {
            ""
        };
        let dependencies: String = coordinates(set).split_whitespace().map(|coordinate| {
            let [group, artifact, version, ref classifier @ ..] = coordinate.split(':').collect::<Vec<_>>()[..] else { panic!("{coordinate}") };
            let classifier = classifier.concat();
            format!("<dependency><groupId>{group}</groupId><artifactId>{artifact}</artifactId><version>{version}</version><classifier>{classifier}</classifier>{alone}</dependency>")
        }).collect();
        let project =
            "<modelVersion>4.0.0</modelVersion><groupId>lab</groupId><artifactId>lab</artifactId><version>1</version>";

        std::fs::write(
            dir.join("pom.xml"),
            format!("<project>{project}<dependencies>{dependencies}</dependencies></project>"),
        )
        .unwrap();
        output(
            Command::new("mvn")
                .args(["-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=lib"])
                .current_dir(dir),
        );
    });
    format!("{}/lib/*", dir.display())
}

/// `quick` starts faster and runs slower.
pub fn java(class_path: &str, quick: bool) -> Command {
    let mut command = Command::new("java");
    command
        .args(["-XX:+UseSerialGC", "-Xmx1g", "-Duser.timezone=UTC", "-Dfile.encoding=UTF-8", "-cp", class_path])
        .args(quick.then_some("-XX:TieredStopAtLevel=1"));
    command
}

/// A self-signed key in a store whose password is `secret`.
pub fn keystore(path: &Path, kind: &str) {
    let options = "-genkeypair -alias key -keyalg RSA -keysize 2048 -dname CN=collector -storepass secret -keypass secret -storetype";
    output(Command::new("keytool").args(options.split(' ')).arg(kind).arg("-keystore").arg(path));
}

pub struct Flume {
    pub daemon: Daemon,
    monitor: u16,
    _home: TempDir,
}

impl Flume {
    pub fn start(class_path: &str, short: &str, ports: &[u16]) -> Self {
        Self::start_with(java(class_path, true), short, ports)
    }

    /// Returns once it listens on `ports`.
    pub fn start_with(mut java: Command, short: &str, ports: &[u16]) -> Self {
        let home = TempDir::new().unwrap();
        let monitor = free_port();
        std::fs::write(home.path().join("flume.conf"), properties(short)).unwrap();
        java.current_dir(&home).arg(format!("-Duser.home={}", home.path().display()));
        java.args(["-Dflume.monitoring.type=http", &format!("-Dflume.monitoring.port={monitor}")]);
        java.args("org.apache.flume.node.Application --no-reload-conf -n a1 -f flume.conf".split(' '));
        let mut daemon = Daemon::start(&mut java, &home.path().join("flume.log"));
        wait_for("Flume to listen", || {
            assert!(daemon.exited().is_none(), "Flume has exited");
            listens(monitor) && ports.iter().all(|port| listens(*port))
        });
        Self { daemon, monitor, _home: home }
    }

    pub fn metrics(&self) -> serde_json::Value {
        flume_json(self.monitor)
    }
}

pub fn flume_json(port: u16) -> serde_json::Value {
    http(port, "GET /metrics", "").and_then(|(_, body)| serde_json::from_str(&body).ok()).unwrap_or_default()
}

/// A counter of Flume's JSON, over all components whose name begins with `start`.
pub fn total(metrics: &serde_json::Value, start: &str, counter: &str) -> u64 {
    let components = metrics.as_object().into_iter().flatten().filter(|(name, _)| name.starts_with(start));
    components.filter_map(|(_, members)| members[counter].as_str()?.parse::<u64>().ok()).sum()
}
