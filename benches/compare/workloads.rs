//! What is measured, against what, and with which targets.

use crate::events::COLUMNS;
use Target::{CallsASecond, Cpu, FilesABucket, LimitCpu, LimitRate, P99Ms, PeakMib, Rate, Size};

#[derive(Clone, Copy)]
pub struct Workload {
    /// For choosing it on the command line.
    pub key: &'static str,
    pub title: &'static str,
    pub peer: Peer,
    pub targets: &'static [Target],
    pub channel: &'static str,
    /// `0` for a Kafka source.
    pub senders: usize,
    pub batch: usize,
    pub buckets: usize,
    pub event_bytes: usize,
    /// The events repeat after so many bytes.
    pub distinct_bytes: usize,
    pub json: bool,
    pub time: Time,
    /// Deflate and TLS.
    pub secured: bool,
    /// For both collectors, in the short form of `support::properties`.
    pub settings: &'static str,
    pub flume_settings: &'static str,
    pub millpond_settings: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Time {
    InHeader,
    InBody,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    Flume,
    /// Millpond itself, with [`MAIN`].
    OneBucket,
    /// Millpond itself, with [`KAFKA`] on the same topic.
    TextFromKafka,
    Fdatasync,
    DuckDb,
    ObjectStore,
}

/// `Rate`, `Cpu` and `Size` are in times the peer's. The rates are floors, and the others ceilings.
#[derive(Clone, Copy)]
pub enum Target {
    Rate(f64),
    Cpu(f64),
    Size(f64),
    LimitRate(f64),
    LimitCpu(f64),
    P99Ms(f64),
    PeakMib(f64),
    CallsASecond(f64),
    FilesABucket(f64),
}

pub const SCRIPT: &str = r#"let event = parse_json(body); event.ip = "0.0.0.0"; body = to_json(event);"#;

pub const MAIN: Workload = Workload {
    key: "memory",
    title: "`memory`, 8 senders",
    peer: Peer::Flume,
    targets: &[Rate(25.0), LimitRate(0.8), LimitCpu(1.75), P99Ms(50.0), PeakMib(64.0)],
    channel: "memory",
    senders: 8,
    batch: 1000,
    buckets: 1,
    event_bytes: 280,
    distinct_bytes: 4_000_000,
    json: false,
    time: Time::InHeader,
    secured: false,
    settings: "",
    flume_settings: "",
    millpond_settings: "",
};

pub const KAFKA: Workload = Workload {
    key: "kafka",
    title: "Kafka source, `file`",
    targets: &[Rate(20.0)],
    channel: "file",
    senders: 0,
    ..MAIN
};

pub const ALL: [Workload; 18] = [
    MAIN,
    Workload {
        key: "file",
        title: "`file`, 8 senders",
        targets: &[Rate(40.0), PeakMib(64.0)],
        channel: "file",
        ..MAIN
    },
    Workload {
        key: "many-file",
        title: "`file`, 64 senders of 100",
        targets: &[Rate(40.0), PeakMib(64.0)],
        channel: "file",
        senders: 64,
        batch: 100,
        ..MAIN
    },
    Workload {
        key: "one-memory",
        title: "`memory`, 1 sender of 100",
        targets: &[Rate(15.0), PeakMib(64.0)],
        senders: 1,
        batch: 100,
        ..MAIN
    },
    Workload {
        key: "gzip",
        title: "gzip stream",
        targets: &[Rate(25.0), Size(1.05), PeakMib(64.0)],
        settings: "k.hdfs.fileType=CompressedStream; k.hdfs.codeC=gzip",
        ..MAIN
    },
    Workload {
        key: "snappy",
        title: "Snappy SequenceFile",
        targets: &[Rate(25.0), PeakMib(64.0)],
        settings: "k.hdfs.fileType=SequenceFile; k.hdfs.codeC=snappy",
        ..MAIN
    },
    Workload {
        key: "tls",
        title: "Deflate and TLS",
        targets: &[Rate(8.0), PeakMib(64.0)],
        secured: true,
        settings: "r.compression-type=deflate; r.ssl=true; r.keystore=LAB/key.p12; r.keystore-password=secret",
        ..MAIN
    },
    Workload {
        key: "json",
        title: "Time from a JSON body",
        targets: &[Rate(12.0), PeakMib(64.0)],
        json: true,
        time: Time::InBody,
        settings: "r.interceptors=i",
        flume_settings: r#"I.type=regex_extractor; I.regex="ts":(\\d+); I.serializers=t; I.serializers.t.name=timestamp"#,
        millpond_settings: "I.type=event_time; I.jsonField=ts",
        ..MAIN
    },
    Workload {
        key: "script",
        title: "A script rewrites a field",
        targets: &[Rate(2.0), PeakMib(64.0)],
        json: true,
        settings: "r.interceptors=i",
        flume_settings: r#"I.type=search_replace; I.searchPattern="ip":"[^"]*"; I.replaceString="ip":"0.0.0.0""#,
        millpond_settings: "I.type=script; I.file=LAB/rewrite.rhai",
        ..MAIN
    },
    KAFKA,
    Workload {
        key: "kafka-parquet",
        title: "Kafka to Parquet, 100 directories",
        peer: Peer::TextFromKafka,
        targets: &[Rate(0.6), PeakMib(256.0)],
        buckets: 100,
        json: true,
        // No record comes twice, which a dictionary would make free.
        distinct_bytes: usize::MAX,
        settings: "r.interceptors=j i; r.interceptors.j.type=json; r.interceptors.j.headers=logtypename=shop
                   I.type=event_time; I.jsonField=ts; k.partition.marker=_SUCCESS; k.partition.manifest=_manifest.json
                   k.hdfs.fileType=Parquet; k.parquet.schema=shop string, COLUMNS",
        ..KAFKA
    },
    Workload {
        key: "one-file",
        title: "`file`, 1 sender of 100",
        peer: Peer::Fdatasync,
        targets: &[Rate(0.5), PeakMib(64.0)],
        channel: "file",
        senders: 1,
        batch: 100,
        ..MAIN
    },
    Workload {
        key: "100",
        title: "100 buckets",
        peer: Peer::OneBucket,
        targets: &[Rate(0.95), PeakMib(96.0)],
        buckets: 100,
        ..MAIN
    },
    Workload {
        key: "1000",
        title: "1,000 buckets",
        peer: Peer::OneBucket,
        targets: &[Rate(0.7), PeakMib(128.0), CallsASecond(50.0)],
        buckets: 1000,
        // The run is twice on the journal's disk: in the segments, and spilled.
        settings: "c.maxJournalBytes=20000000000",
        ..MAIN
    },
    Workload {
        key: "10000",
        title: "10,000 buckets",
        peer: Peer::OneBucket,
        targets: &[FilesABucket(1.0), PeakMib(256.0)],
        buckets: 10_000,
        distinct_bytes: 56_000_000,
        settings: "k.hdfs.maxOpenFiles=10000; c.maxJournalBytes=20000000000",
        ..MAIN
    },
    Workload {
        key: "markers",
        title: "`json`, `event_time`, manifest",
        peer: Peer::OneBucket,
        targets: &[Rate(0.7), PeakMib(64.0)],
        json: true,
        time: Time::InBody,
        settings: "r.interceptors=j i; r.interceptors.j.type=json; r.interceptors.j.headers=method=method
            I.type=event_time; I.jsonField=ts
            k.partition.marker=_SUCCESS; k.partition.manifest=_manifest.json; k.partition.senderHeader=host",
        ..MAIN
    },
    Workload {
        key: "parquet",
        title: "JSON to Parquet",
        peer: Peer::DuckDb,
        targets: &[Cpu(1.5), Size(1.1)],
        json: true,
        // No row group of either holds an event twice, which a dictionary would make free.
        distinct_bytes: 56_000_000,
        settings: "k.hdfs.fileType=Parquet; k.parquet.schema=COLUMNS; k.hdfs.rollSize=1073741824",
        ..MAIN
    },
    Workload {
        key: "s3",
        title: "S3",
        peer: Peer::ObjectStore,
        targets: &[Rate(0.75)],
        settings: "k.hdfs.path=s3a://lab/bench/%Y%m%d/%H; k.hdfs.rollSize=134217728",
        ..MAIN
    },
];

impl Workload {
    /// `lab` is the directory of the key and the script. Later settings replace earlier ones.
    pub fn configuration(&self, port: u16, root: &str, lab: &str, own: &str) -> String {
        let usual = crate::support::usual(port, self.channel, &format!("{root}/%{{logtypename}}/%Y%m%d/%H"));
        // A `file` channel has its default.
        let capacity = if self.channel == "file" { 1_000_000 } else { 100_000 };
        let all = format!(
            "{usual} c.capacity={capacity}; k.hdfs.rollInterval=600; k.hdfs.callTimeout=60000; {}; {own}",
            self.settings
        );
        let all =
            all.replace("I.", "r.interceptors.i.").replace("COLUMNS", COLUMNS).replace("LAB/", &format!("{lab}/"));
        let is_for_avro = |setting: &&str| ["r.bind=", "r.port="].iter().any(|key| setting.contains(key));
        all.split(';').filter(|setting| self.senders > 0 || !is_for_avro(setting)).collect::<Vec<_>>().join(";")
    }

    /// Whether each event is its bytes and a line feed in the files.
    pub fn is_stored_plain(&self) -> bool {
        self.settings.is_empty() || self.secured || self.buckets > 1 && !self.json
    }
}
