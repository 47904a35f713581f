//! A topic that holds the events of one run, on a real broker.

use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::feed::Reader;
use crate::figures::Figures;
use crate::support::kafka::{Broker, SOURCE};
use crate::workloads::Workload;

/// Millpond and librdkafka read one topic that holds a whole run. Flume's own gets the events of each of its runs.
const FULL: &str = "access";
const FLUMES: &str = "flume";
const PARTITIONS: i32 = 8;
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Topic {
    broker: Broker,
    events: u64,
    workload: Workload,
}

impl Topic {
    pub fn new(workload: Workload, events: u64) -> Self {
        let mut broker = Broker::new();
        broker.quick = false;
        let broker = broker.up("", "");
        [FULL, FLUMES].into_iter().for_each(|name| broker.create(name, PARTITIONS));
        let topic = Self { broker, events, workload };
        topic.fill(FULL, events);
        assert_eq!(topic.broker.count(FULL) as u64, events);
        topic
    }

    pub fn send_to_flume(&self, events: u64) {
        self.fill(FLUMES, events);
    }

    fn fill(&self, name: &str, events: u64) {
        let producer: BaseProducer = self.broker.client().set("linger.ms", "50").set("acks", "1").create().unwrap();
        let batches = std::iter::repeat_with(|| crate::events::batches(self.workload)).flatten();
        for (index, event) in batches.flatten().take(events as usize).enumerate() {
            let partition = (index / 1000) as i32 % PARTITIONS;
            while producer.send(BaseRecord::<(), _>::to(name).partition(partition).payload(&event.body)).is_err() {
                producer.poll(Duration::from_millis(10));
            }
        }
        producer.flush(PATIENCE).unwrap();
    }

    /// In a new group, which begins with the first record.
    pub fn source(&self, reader: Reader) -> String {
        let name = if reader == Reader::Flume { FLUMES } else { FULL };
        // Flume's session must outlast the time for which it is frozen.
        let patience = match reader {
            Reader::Flume => {
                "r.kafka.consumer.session.timeout.ms=600000; r.kafka.consumer.max.poll.interval.ms=600000;"
            }
            Reader::Millpond => "",
        };
        format!(
            "r.type={SOURCE}; r.kafka.bootstrap.servers={}; r.kafka.topics={name}; r.batchSize=10000
             r.kafka.consumer.group.id=g{}; r.kafka.consumer.auto.offset.reset=earliest
             r.kafka.consumer.max.poll.records=10000; r.batchDurationMillis=100; r.topicHeader=logtypename; {patience}",
            self.broker.address,
            fastrand::u64(..)
        )
    }

    /// librdkafka alone reads it, and keeps nothing.
    pub fn read(&self) -> Figures {
        let mut client = self.broker.client();
        client.set("group.id", format!("g{}", fastrand::u64(..))).set("auto.offset.reset", "earliest");
        // By default it rests for a second whenever its queue is full.
        let consumer: BaseConsumer = client.set("fetch.queue.backoff.ms", "5").create().unwrap();
        Figures::of_own(|| {
            consumer.subscribe(&[FULL]).unwrap();
            let mut read = 0;
            let mut silent = 0;
            while read < self.events {
                // It also returns nothing after each rebalance and commit.
                match consumer.poll(Duration::from_secs(1)) {
                    Some(record) => (read, silent) = (read + u64::from(record.is_ok()), 0),
                    None => silent += 1,
                }
                assert!(silent < PATIENCE.as_secs(), "only {read} records have come");
            }
            self.events
        })
    }
}
