//! The text of a first configuration.

use super::places::{Address, Destination, Source};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Gzip,
    Parquet,
}

pub struct Plan {
    pub source: Source,
    pub destination: Destination,
    pub format: Format,
    pub columns: Option<String>,
    pub time_field: Option<String>,
    pub time_zone: Option<String>,
    pub table: Option<String>,
    pub metastore: Option<String>,
}

/// A properties file that is being written.
struct Page {
    text: String,
    agent: &'static str,
    /// What all keys of the current section start with.
    prefix: String,
}

impl Page {
    fn comment(&mut self, sentence: &str) {
        self.text += &format!("# {sentence}\n");
    }

    fn section(&mut self, kind: &str, name: &str) {
        self.text.push('\n');
        self.prefix = format!("{}.{kind}.{name}", self.agent);
    }

    /// Sets a key to a value that is written as the file needs it.
    fn set(&mut self, key: &str, value: impl std::fmt::Display) {
        self.text += &format!("{}.{key} = {value}\n", self.prefix);
    }

    /// Sets a key to text from the command line, which must not be read as an escape, a variable or another line.
    fn set_text(&mut self, key: &str, text: &str) {
        let escaped = text.replace('\\', r"\\").replace('\n', r"\n").replace('\r', r"\r").replace("${", "$${");
        self.set(key, escaped);
    }

    /// Shows a key that the reader may want.
    fn offer(&mut self, key: &str, value: &str) {
        self.text.push('#');
        self.set(key, value);
    }
}

impl Plan {
    pub fn text(&self) -> String {
        let (agent, sinks) = match &self.destination {
            Destination::Directory(_) => ("collector", vec!["files".to_owned()]),
            Destination::Collectors(all) => ("sender", (1..=all.len()).map(|nth| format!("collector{nth}")).collect()),
        };
        let mut page = Page { text: String::new(), agent, prefix: agent.to_owned() };
        page.comment(&format!("A Millpond {agent}. Events go from the source, through the channel, to a sink."));
        page.comment("After a change, run `millpond check -f FILE`. The pages in docs/reference list all keys.");
        page.set("sources", "input");
        page.set("channels", "journal");
        page.set("sinks", sinks.join(" "));
        self.write_source(&mut page);
        self.write_interceptors(&mut page);
        write_channel(&mut page);
        match &self.destination {
            Destination::Directory(url) => {
                self.write_files(&mut page, url);
                self.write_partitions(&mut page);
            }
            Destination::Collectors(addresses) => write_collectors(&mut page, &sinks, addresses),
        }
        page.text
    }

    fn write_source(&self, page: &mut Page) {
        page.section("sources", "input");
        match &self.source {
            Source::Avro(address) => {
                page.comment("Senders, which run Flume or Millpond, point their avro sinks at this port.");
                write_listener(page, "avro", "bind", address);
            }
            Source::Http(address) => {
                page.comment(r#"Programs POST their events as JSON: [{"headers": {"a": "b"}, "body": "text"}]"#);
                write_listener(page, "http", "bind", address);
            }
            Source::Syslog(address) => {
                page.comment("Syslog messages come over TCP. For UDP, write syslogudp.");
                write_listener(page, "syslogtcp", "host", address);
            }
            Source::Kafka { brokers, topics } => {
                page.set("type", "org.apache.flume.source.kafka.KafkaSource");
                page.set_text("kafka.bootstrap.servers", brokers);
                page.set_text("kafka.topics", topics);
                page.comment(
                    "Collectors in the same group share the records. Another destination needs another group.",
                );
                page.set("kafka.consumer.group.id", format!("millpond-{:08x}", self.destination.checksum()));
                page.comment("A new group starts with the oldest record that Kafka has.");
                page.set("kafka.consumer.auto.offset.reset", "earliest");
            }
            Source::Logs(pattern) => {
                page.comment("Each line of these log files is an event. Log rotation needs no setting.");
                page.set("type", "TAILDIR");
                page.set("filegroups", "logs");
                page.comment("The last part of the path is a regular expression, not a shell pattern.");
                page.set_text("filegroups.logs", pattern);
            }
            Source::Spool(directory) => {
                page.comment("Move each finished file into this directory. Once it is read, it ends in .COMPLETED.");
                page.set("type", "spooldir");
                page.set_text("spoolDir", directory);
                page.comment("A longer line is cut into several events.");
                page.set("deserializer.maxLineLength", 1 << 20);
            }
        }
        page.set("channels", "journal");
    }

    fn write_interceptors(&self, page: &mut Page) {
        let is_kafka = matches!(self.source, Source::Kafka { .. });
        if is_kafka && self.time_field.is_none() {
            return;
        }
        let reads_own_files = matches!(self.source, Source::Logs(_) | Source::Spool(_));
        page.set("interceptors", if reads_own_files { "time host" } else { "time" });
        if let Some(field) = &self.time_field {
            page.comment("This field of each JSON event holds its time. The time chooses the event's directory.");
            page.set("interceptors.time.type", "event_time");
            page.set_text("interceptors.time.jsonField", field);
            page.comment("The zone of a time that has no offset. Without this key, it is the machine's zone.");
            match &self.time_zone {
                Some(zone) => page.set_text("interceptors.time.timeZone", zone),
                None => page.offer("interceptors.time.timeZone", "UTC"),
            }
        } else {
            page.comment("An event without a timestamp header gets the time at which it arrives.");
            page.set("interceptors.time.type", "timestamp");
            page.set("interceptors.time.preserveExisting", true);
        }
        if reads_own_files {
            page.comment("The header `host` names this machine.");
            page.set("interceptors.host.type", "host");
            page.set("interceptors.host.useIP", false);
        }
    }

    fn write_files(&self, page: &mut Page, url: &str) {
        page.section("sinks", "files");
        page.comment("The sink of type hdfs writes files: to HDFS, to S3 or to a local disk.");
        page.set("type", "hdfs");
        page.set("channel", "journal");
        page.comment("Each hour gets a directory.");
        page.set_text("hdfs.path", &format!("{url}/ds=%Y-%m-%d/hour=%H"));
        page.set_text("hdfs.timeZone", self.time_zone.as_deref().unwrap_or("UTC"));
        match self.format {
            Format::Text => page.set("hdfs.fileType", "DataStream"),
            Format::Gzip => {
                page.set("hdfs.fileType", "CompressedStream");
                page.set("hdfs.codeC", "gzip");
            }
            Format::Parquet => page.set("hdfs.fileType", "Parquet"),
        }
        if let Some(columns) = &self.columns {
            page.comment("The fields of each JSON event fill these columns. Other fields go to the column _rest.");
            page.set_text("parquet.schema", columns);
            page.comment("For CSV in place of JSON, see \"Delimited lines\" in docs/reference/parquet.md.");
        }
        page.comment("Hive and Spark skip a file while its name starts with this.");
        page.set("hdfs.inUsePrefix", "_");
        page.comment("A file is finished after 10 minutes, or after 1 GiB of events.");
        page.set("hdfs.rollInterval", 600);
        page.set("hdfs.rollSize", 1 << 30);
        page.set("hdfs.rollCount", 0);
    }

    fn write_partitions(&self, page: &mut Page) {
        page.comment("When an hour is complete, its directory gets a list of its files, and a marker.");
        page.set("partition.manifest", "_manifest.json");
        page.set("partition.marker", "_SUCCESS");
        if let Some(table) = &self.table {
            page.comment("The hour is then added to this table, whose partition keys must be ds and hour.");
            page.set_text("partition.table", table);
        }
        if let Some(metastore) = &self.metastore {
            page.set_text("partition.metastore", metastore);
        }
        page.comment("To merge the small files of each hour before its marker:");
        page.offer("partition.merge", "true");
        page.comment("To delete old hours:");
        page.offer("partition.keep", "90d");
    }
}

fn write_listener(page: &mut Page, r#type: &str, host_key: &str, address: &Address) {
    page.set("type", r#type);
    page.set_text(host_key, &address.host);
    page.set("port", address.port);
}

fn write_channel(page: &mut Page) {
    page.section("channels", "journal");
    page.comment("Events wait on the local disk until they are delivered. They survive a crash and a power loss.");
    page.set("type", "file");
    page.comment("Each agent on this machine needs a directory of its own.");
    let directory = format!("${{env:HOME}}/.flume/{}", page.agent);
    page.set("dataDirs", directory);
    page.comment("New events are refused while so many wait, or while the disk has less than 500 MiB free.");
    page.set("capacity", 100_000_000);
}

fn write_collectors(page: &mut Page, sinks: &[String], addresses: &[Address]) {
    for (sink, address) in sinks.iter().zip(addresses) {
        page.section("sinks", sink);
        page.set("type", "avro");
        page.set("channel", "journal");
        page.set_text("hostname", &address.host);
        page.set("port", address.port);
    }
    if sinks.len() > 1 {
        page.text.push('\n');
        page.prefix = page.agent.to_owned();
        page.comment("The collectors share the events. While one is down, the others get them all.");
        page.set("sinkgroups", "collectors");
        page.set("sinkgroups.collectors.sinks", sinks.join(" "));
        page.set("sinkgroups.collectors.processor.type", "load_balance");
    }
}
