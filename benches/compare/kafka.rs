//! A topic that holds the events of one run, on a real broker.

use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::figures::Figures;
use crate::support::kafka::{Broker, SOURCE};
use crate::workloads::Workload;

const NAME: &str = "access";
const PARTITIONS: i32 = 8;
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Topic {
    broker: Broker,
    events: u64,
}

impl Topic {
    pub fn new(workload: Workload, events: u64) -> Self {
        let broker = Broker { quick: false, ..Broker::new() }.up("", "");
        broker.create(NAME, PARTITIONS);
        let producer: BaseProducer = broker.client().set("linger.ms", "50").set("acks", "1").create().unwrap();
        let bodies: Vec<_> = crate::events::batches(workload).flatten().map(|event| event.body).collect();
        for (index, body) in bodies.iter().cycle().take(events as usize).enumerate() {
            let partition = (index / 1000) as i32 % PARTITIONS;
            while producer.send(BaseRecord::<(), _>::to(NAME).partition(partition).payload(body)).is_err() {
                producer.poll(Duration::from_millis(10));
            }
        }
        producer.flush(PATIENCE).unwrap();
        assert_eq!(broker.count(NAME) as u64, events);
        Self { broker, events }
    }

    /// In a new group, which begins with the first record.
    pub fn source(&self) -> String {
        format!(
            "r.type={SOURCE}; r.kafka.bootstrap.servers={}; r.kafka.topics={NAME}; r.batchSize=10000
             r.kafka.consumer.group.id=g{}; r.kafka.consumer.auto.offset.reset=earliest
             r.kafka.consumer.max.poll.records=10000; r.topicHeader=logtypename;",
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
            consumer.subscribe(&[NAME]).unwrap();
            (0..self.events).for_each(|_| drop(consumer.poll(PATIENCE).unwrap().unwrap()));
            self.events
        })
    }
}
