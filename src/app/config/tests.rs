mod reference;

use std::path::PathBuf;
use std::sync::Arc;

use super::*;
use crate::intake::batcher::interceptor::{Interceptor, Value};
use crate::java::hadoop;
use crate::testing::{context, mutate, seeds};

/// It has no findings, and eighteen lines.
const CLEAN: &str = "a1.sources = r1\na1.channels = c1\na1.sinks = k1
a1.sources.r1.type = avro\na1.sources.r1.bind = 0.0.0.0\na1.sources.r1.port = 4141\na1.sources.r1.channels = c1
a1.channels.c1.type = memory\na1.channels.c1.capacity = 1000000
a1.sinks.k1.type = hdfs\na1.sinks.k1.channel = c1\na1.sinks.k1.hdfs.path = hdfs://nn/%{städte}/%Y%m%d
a1.sinks.k1.hdfs.fileType = DataStream\na1.sinks.k1.hdfs.rollCount = 0\na1.sinks.k1.hdfs.rollSize = 0
a1.sinks.k1.hdfs.inUsePrefix = _\na1.sources.r1.interceptors = t\na1.sources.r1.interceptors.t.type = timestamp\n";

fn file(name: &str, bytes: impl Into<Vec<u8>>) -> File {
    File { name: name.to_owned(), bytes: bytes.into() }
}

/// The changes are a second file, in which `R.`, `C.` and `K.` stand for source, channel and sink.
fn changed(changes: &str, context: &Context) -> Loaded {
    let changes = format!("\n{changes}")
        .replace("\nR.", "\na1.sources.r1.")
        .replace("\nC.", "\na1.channels.c1.")
        .replace("\nK.", "\na1.sinks.k1.");
    load(&[file("clean", CLEAN), file("changes", &changes[1..])], Some("a1"), context, 1_709_622_489_123)
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let clean = load(&[file("f", CLEAN)], None, &context(), 1);
    assert_eq!(clean.findings, []);
    assert_eq!(clean.agent.channels[0].dir, PathBuf::from("/state/a1-4141-c1"));
    let utf16 = [0xfeff].into_iter().chain(CLEAN.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    let variants = [
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        CLEAN.replace('\n', " \t\r  "),
        CLEAN.replace(" = ", ":"),
        CLEAN.replace(" = ", " \\\r\n   "),
        CLEAN.replace("= avro", "= AVRO").replace("DataStream", "datastream"),
        CLEAN.replace('ä', "\\u00e4"),
        format!("# a \\\n! b\n{}", CLEAN.trim_end()),
    ];
    for bytes in variants.map(String::into_bytes).into_iter().chain([utf16]) {
        let loaded = load(&[file("f", bytes)], None, &context(), 1);
        assert_eq!((loaded.findings, &loaded.agent), (vec![], &clean.agent));
    }
    let latin1 =
        load(&[file("f", CLEAN.chars().map(|char| char as u8).collect::<Vec<_>>())], None, &context(), 1).findings;
    assert_eq!((latin1[0].line, &*latin1[0].message), (Some(12), "this line is not UTF-8"));
}

#[test]
fn each_fault_has_its_severity_line_and_words() {
    use Severity::{Error, Warning};
    for (changes, severity, words) in [
        ("K.rollInterval = 3600", Warning, "Did you mean a1.sinks.k1.hdfs.rollInterval?"),
        ("K.hdfs.batchsize = 5", Warning, "k1.hdfs.batchSize?"),
        ("K.hdfs.serializer = HEADER_AND_TEXT", Warning, "k1.serializer?"),
        ("K.hdfs.writeFormat = HEADER_AND_TEXT", Warning, "k1.serializer = HEADER_AND_TEXT?"),
        ("a1.sink.k1.hdfs.round = true", Warning, "Did you mean a1.sinks.k1.hdfs.round?"),
        ("C.keepalive = 3", Warning, "c1.keep-alive?"),
        ("K.hdfs.filePrefix = web # note", Warning, "part of the value"),
        ("K.hdfs.filePrefix = \\web", Warning, "backslash before `w`"),
        ("K.hdfs.timeZone = UTC+8", Warning, "GMT applies"),
        ("K.hdfs.roundUnit = day\nK.hdfs.round = true", Warning, "nothing is rounded"),
        ("K.hdfs.fileSuffix =", Warning, "default applies"),
        ("a1.sinks.k2.type = kafka", Warning, "not listed"),
        ("C.capacity = 100", Warning, "costs only disk"),
        ("C.capacity = lots", Warning, "default applies"),
        ("K.hdfs.round = yes", Warning, "counts as false"),
        ("K.hdfs.filePrefix = ${HOME}", Warning, "needs `env:`"),
        (
            "K.hdfs.useLocalTimeStamp = true\nR.interceptors.t.type = event_time\nR.interceptors.t.column = 1",
            Warning,
            "undoes the event_time",
        ),
        ("K.partition.marker = _S\nK.hdfs.path = hdfs://nn/%H", Warning, "no marker"),
        ("a1.channels.c2.type = file\na1.channels = c1 c2", Warning, "no sink takes"),
        ("K.hdfs.rollSize = 128M", Error, "no unit"),
        ("R.port = 99999", Error, "from 0 to 65535"),
        ("K.channel = c9", Error, "no channel `c9`"),
        ("R.type = thrift", Error, "a1.sinks.millpond.type = avro"),
        ("R.interceptors.t.type = com.x.TimeInterceptor$Builder", Error, "event_time takes"),
        ("K.hdfs.path = abfs://bucket/x", Error, "not to abfs:"),
        ("K.hdfs.path = hdfs://nn/%H:%M", Error, "no colon"),
        ("K.hdfs.codeC = gzip", Error, "cannot have a codec"),
        ("K.hdfs.writeFormat = text\nK.hdfs.fileType = SequenceFile", Error, "exactly that case"),
        ("C.encryption.activeKey = k", Error, "not encrypted"),
        ("R.ssl = true", Error, "needs a key"),
        ("a1.sinks = k1,k2", Error, "not commas"),
        ("K.hdfs.filePrefix = ${a1.sinks.k1.hdfs.filePrefix}", Error, "circle"),
        ("K.partition.latePath = /x\nK.partition.late = drop", Warning, "not used"),
        ("K.hdfs.inUsePrefix = ../tmp/", Error, "another directory"),
        ("K.partition.latePath = /%{städte}/%Y%m%d/late\nK.partition.late = divert", Error, "lies in it"),
        (
            "R.interceptors.t.type = timestamp\nR.interceptors = e t\nR.interceptors.e.type = event_time\nR.interceptors.e.column = 1",
            Warning,
            "overwrites",
        ),
        ("K.hdfs.kerberosKeytab = /k", Error, "needs both"),
        (
            "R.interceptors.t.type = event_time\nR.interceptors.t.column = 2\nR.interceptors = e t\nR.interceptors.e.type = event_time\nR.interceptors.e.column = 1",
            Warning,
            "onFailure = keep",
        ),
        (
            "R.interceptors.t.format = YYYY-MM-DD\nR.interceptors.t.type = event_time\nR.interceptors.t.column = 1",
            Warning,
            "day of the year",
        ),
        (
            "R.interceptors.t.format = %Y-%m-%d\nR.interceptors.t.type = event_time\nR.interceptors.t.column = 1",
            Warning,
            "strftime",
        ),
        ("R.interceptors.t.regex = [[:alpha:]]\nR.interceptors.t.type = regex_filter", Error, "no POSIX class"),
        (
            "R.interceptors.t.searchPattern = (a*)*\nR.interceptors.t.type = search_replace",
            Warning,
            "can match nothing",
        ),
    ] {
        let findings = changed(changes, &context()).findings;
        let found = findings
            .iter()
            .find(|finding| finding.to_string().contains(words))
            .unwrap_or_else(|| panic!("{changes}: {findings:#?}"));
        assert_eq!((found.severity, found.place()), (severity, "changes:1".to_owned()), "{changes}");
    }
}

#[test]
fn the_default_rolls_and_visible_files_are_pointed_out() {
    let bare: String = CLEAN.lines().take(13).map(|line| format!("{line}\n")).collect();
    let findings = load(&[file("f", bare)], None, &context(), 1).findings;
    for words in ["every 10 events or 1024 bytes", "Hive and Spark see", "sets no timestamp header"] {
        assert!(
            findings.iter().any(|finding| finding.message.contains(words) && finding.severity == Severity::Warning),
            "{words}"
        );
    }
}

#[test]
fn keys_of_hadoop_that_do_not_give_what_they_give_flume_are_named() {
    use Severity::{Error, Warning};
    for (key, value, severity, words) in [
        ("dfs.client.socket-timeout", "20000", Warning, "quiet files"),
        ("hadoop.security.key.provider.path", "kms://https@k:9600/kms", Warning, "system's store"),
        ("hadoop.security.key.provider.path", "jceks://file/k", Warning, "names no KMS"),
        ("io.compression.codec.snappy.buffersize", "65536", Error, "snappy.buffersize"),
        ("fs.hdfs.impl", "org.apache.hadoop.fs.viewfs.ViewFileSystemOverloadScheme", Error, "fs.hdfs.impl"),
        (
            "hadoop.rpc.socket.factory.class.default",
            "org.apache.hadoop.net.SocksSocketFactory",
            Error,
            "socket.factory",
        ),
    ] {
        let hadoop = Arc::new(hadoop::Conf::new([(key.to_owned(), value.to_owned())].into()).unwrap());
        let findings =
            changed("K.hdfs.fileType = CompressedStream\nK.hdfs.codeC = snappy", &Context { hadoop, ..context() })
                .findings;
        assert!(
            matches!(&findings[..], [one] if one.severity == severity && one.message.contains(words)),
            "{key}: {findings:?}"
        );
    }
}

#[test]
fn the_keys_for_faults_reach_the_store() {
    let keys =
        "K.hdfs.minBlockReplicas = 1\nK.hdfs.callTimeout = 4000\nK.hdfs.retryInterval = 1\nK.hdfs.closeTries = 1";
    let loaded = changed(keys, &context());
    let store = &loaded.agent.sinks[0].files().unwrap().store;
    assert_eq!((loaded.errors(), store.min_replicas, store.call_timeout.as_millis()), (0, Some(1), 4000));
}

#[test]
fn references_are_replaced_as_in_flume() {
    let mut context = context();
    context.variables.extend([("A".to_owned(), "x$1".to_owned()), ("NAME".to_owned(), "A".to_owned())]);
    context.properties.insert("p".to_owned(), "y".to_owned());
    let value = |text: &str, context: &Context| {
        let changes = format!(
            "R.interceptors.t.type = static\nR.interceptors.t.value = <{text}>\nbase = ${{sys:p}}\na1.configfilters = f\na1.configfilters.f.type = env"
        );
        let Interceptor::Set { value: Value::Text(value), .. } =
            changed(&changes, context).agent.sources[0].batcher.interceptors[0].clone()
        else {
            panic!()
        };
        value
    };
    for (text, expected) in [
        ("${env:A}", "x$1"),
        ("${env:${env:NAME}}", "x$1"),
        ("${env:B:-none}", "none"),
        ("$${env:A}", "${env:A}"),
        ("${base}", "y"),
        ("${A}", "${A}"),
        ("${date:yyyy-MM}", "2024-03"),
        ("${f['A']}${f[A]}", "x$1x$1"),
        ("${env:A", "${env:A"),
    ] {
        assert_eq!(value(text, &context), format!("<{expected}>"));
    }
    context
        .properties
        .insert("propertiesImplementation".to_owned(), "org.apache.flume.node.EnvVarResolverProperties".to_owned());
    assert_eq!(value("${A}${B}", &context), "<x$1>");
}

const KAFKA: &str =
    "R.type = org.apache.flume.source.kafka.KafkaSource\nR.kafka.bootstrap.servers = k:1\nR.kafka.topics = t";

#[test]
fn kafkas_keys_are_translated_or_reported() {
    use Severity::{Error, Warning};
    let load = |lines: &str, context: &Context| {
        changed(&format!("{KAFKA}\n{}", lines.replace("Q.", "R.kafka.consumer.")), context)
    };
    let login = "Q.security.protocol = sasl_plaintext\nQ.sasl.mechanism = PLAIN\nQ.sasl.jaas.config = a.PlainLoginModule required username=me password=\"hunter2\";";
    let loaded = load(&format!("{login}\nR.groupId = g\nQ.fetch.max.wait.ms = 7"), &context());
    let client = &loaded.agent.sources[0].settings.kafka().unwrap().client;
    let keys = ["group.id", "fetch.wait.max.ms", "sasl.password", "isolation.level"];
    assert_eq!((loaded.errors(), keys.map(|key| client.get(key))), (0, ["g", "7", "hunter2", "read_committed"]));
    assert!(!format!("{:?}", loaded.agent).contains("hunter2"));
    for (lines, severity, words) in [
        ("Q.sasl.jass.config = a.PlainLoginModule required password=\"hunter2\";", Warning, "has no effect"),
        ("Q.security.protocol = SSL\nQ.ssl.client.auth = required", Warning, "a key of brokers"),
        (
            "K.type = org.apache.flume.sink.kafka.KafkaSink\nK.brokerList = k:1\nK.kafka.producer.delivery.timeout.ms = 1",
            Error,
            "linger.ms",
        ),
        #[cfg(feature = "kafka")]
        ("Q.request.timeout.ms = 305000", Warning, "so it is 300000"),
        ("Q.metric.reporters = x", Warning, "has no effect"),
        ("Q.ssl.truststore.location = /t", Warning, "security.protocol is PLAINTEXT"),
        ("Q.security.protocol = SSL\nQ.ssl.cipher.suites = x", Error, "no counterpart"),
        ("Q.security.protocol = SASL_SSL", Error, "needs a login"),
        (&format!("{login} hunter2"), Error, "several login modules"),
        (&format!("{login}\nQ.sasl.mechanism = GSSAPI"), Error, "does not serve"),
        ("Q.partition.assignment.strategy = a.CooperativeStickyAssignor", Error, "RangeAssignor"),
        ("Q.value.deserializer = my.Own", Error, "Java code"),
        ("R.kafka.topics = a b", Error, "commas"),
        ("R.type = kafka", Error, "source.kafka.KafkaSource"),
        ("K.type = org.apache.flume.sink.kafka.KafkaSink\nK.brokerList = k:1", Warning, "back to the topic"),
        (
            "C.type = org.apache.flume.channel.kafka.KafkaChannel\nC.brokerList = k:1\nC.parseAsFlumeEvent = false",
            Warning,
            "gives no timestamp",
        ),
    ] {
        let findings = load(lines, &context()).findings;
        let is_it = |finding: &Finding| finding.severity == severity && finding.to_string().contains(words);
        assert!(findings.iter().any(is_it) && !format!("{findings:?}").contains("hunter2"), "{lines}: {findings:#?}");
    }
    let without = load("", &Context { has_kafka: false, ..context() }).findings;
    assert!(without.iter().any(|finding| finding.severity == Error && finding.remedy.contains("--features kafka")));
}

#[test]
fn no_finding_shows_a_secret() {
    let changes = "R.keystore-password = hunter2 # x\nR.keystore-password = \\hunter2\nR.keystorePasword = ${hunter2}\nK.hdfs.path = ftp://u:hunter2@h/";
    let findings = changed(changes, &context()).findings;
    assert!(findings.len() >= 4 && !format!("{findings:?}").contains("hunter2"), "{findings:#?}");
}

#[test]
fn no_file_causes_a_panic() {
    let rich = format!(
        "{CLEAN}a1.sinks.k1.partition.marker = _S\na1.sinks.k1.hdfs.filePrefix = ${{env:A:-${{x}}}}\\u0041%[localhost]\na1.sources.r1.interceptors = e\n\
         a1.sources.r1.interceptors.e.type = event_time\na1.sources.r1.interceptors.e.regex = (?i)^\\\\Q[\\\\E([\\\\w-]+)$\na1.sources.r1.interceptors.e.format = dd'T'HH\n"
    );
    assert_eq!(load(&[file("f", rich.clone())], None, &context(), 1).errors(), 0);
    for mut random in seeds(3000) {
        let loaded = load(&[file("f", mutate(&mut random, rich.as_bytes()))], None, &context(), 1);
        assert!(loaded.errors() > 0 || !loaded.agent.channels.is_empty());
    }
}
