//! From events to the records of a topic, as Flume's Kafka sink and Kafka channel make them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashSet;
use parking_lot::Mutex;

use super::{Blame, ClientSettings, Kafka, Message, MessageHeader, Producer, Unsent, is_topic_name};
use crate::base::event::{Batch, Event, TIMESTAMP, excerpt, parse_long, text_of};
use crate::base::limits::PRODUCED_TOPICS;
use crate::java::template::{BadPath, Moment, Template};
use crate::java::time::Zone;

#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub client: ClientSettings,
    pub topic: Template,
    /// The zone of the time escapes in `topic`.
    pub zone: Zone,
    /// An event with this header goes to the topic that it names.
    pub topic_header: Option<String>,
    /// The value is the whole event, and not only its body.
    pub flume_format: bool,
    pub partition: Option<i32>,
    pub partition_header: Option<String>,
    pub timestamp_header: Option<String>,
    pub headers: Vec<HeaderCopy>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HeaderCopy {
    pub in_event: String,
    pub in_kafka: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Unsendable {
    #[error("header {name} is {value}, which is no {what}")]
    Header { name: String, value: String, what: &'static str },
    #[error("its topic would be {0}, which is no name that Kafka allows")]
    Topic(String),
    #[error("its topic cannot be named: {0}")]
    Escape(#[from] BadPath),
    #[error("it names yet another topic, and the limit is {PRODUCED_TOPICS}")]
    TooManyTopics,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Sent,
    /// Trying again would not help.
    Rejected(String),
    /// The event must be sent again, although it may be in its topic.
    Failed(String),
}

impl std::fmt::Display for Destination {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "topic {} of Kafka at {}", self.topic, self.client.servers())
    }
}

impl Destination {
    fn number<T: TryFrom<i64>>(
        event: Event,
        name: Option<&String>,
        what: &'static str,
    ) -> Result<Option<T>, Unsendable> {
        let Some((name, text)) = name.and_then(|name| Some((name, event.header(name.as_bytes())?))) else {
            return Ok(None);
        };
        let number = parse_long(text).filter(|number| *number >= 0).and_then(|number| number.try_into().ok());
        number.map(Some).ok_or_else(|| Unsendable::Header { name: name.clone(), value: excerpt(text), what })
    }

    pub fn message(&self, event: Event) -> Result<Message, Unsendable> {
        let topic = match self.topic_header.as_ref().and_then(|name| event.header(name.as_bytes())) {
            Some(topic) => text_of(topic).into_owned(),
            None => {
                let ms = self.topic.grain().and_then(|_| parse_long(event.header(TIMESTAMP)?));
                let moment = ms.and_then(|ms| Some(Moment { ms, shown: self.zone.at(ms)? }));
                self.topic.expand(moment, &|name| event.header(name.as_bytes()))?
            }
        };
        if !is_topic_name(&topic) {
            return Err(Unsendable::Topic(excerpt(topic.as_bytes())));
        }
        let header = |copy: &HeaderCopy| {
            Some(MessageHeader { name: copy.in_kafka.clone(), value: event.header(copy.in_event.as_bytes())?.to_vec() })
        };
        Ok(Message {
            topic,
            partition: Self::number(event, self.partition_header.as_ref(), "partition")?.or(self.partition),
            key: event.header(b"key").map(|key| text_of(key).into_owned().into_bytes()),
            value: if self.flume_format { event.raw } else { event.body }.to_vec(),
            timestamp_ms: Self::number(event, self.timestamp_header.as_ref(), "time in milliseconds")?,
            headers: self.headers.iter().filter_map(header).collect(),
        })
    }

    /// What the operator has chosen can be repaired, so its events wait. What an event has chosen must stop no other.
    fn outcome(&self, event: Event, Unsent { blame, why }: Unsent) -> Outcome {
        let has = |name: &Option<String>| name.as_ref().is_some_and(|name| event.header(name.as_bytes()).is_some());
        let chose_topic = has(&self.topic_header) || self.topic.headers().next().is_some();
        match blame {
            Blame::Message => Outcome::Rejected(why),
            Blame::Topic if chose_topic => Outcome::Rejected(why),
            Blame::Partition if chose_topic || has(&self.partition_header) => Outcome::Rejected(why),
            Blame::Topic | Blame::Partition => {
                Outcome::Failed(format!("{why}. Check topic {}, its partitions and the login's rights", self.topic))
            }
            Blame::Idempotence => Outcome::Failed(format!(
                "{why}. Check the topic's message.format.version, and the login's right IdempotentWrite. Or remove \
                 kafka.producer.enable.idempotence and the header.* keys"
            )),
            Blame::Broker | Blame::Producer => Outcome::Failed(format!("{why}. Check the brokers and the login")),
        }
    }
}

const IDEMPOTENCE: &str = "enable.idempotence";

/// Sends events to one destination. It connects at its first use.
pub struct Outbox {
    kafka: Arc<dyn Kafka>,
    destination: Destination,
    producer: Mutex<Option<Arc<dyn Producer>>>,
    /// Unless the configuration says which, the producer is idempotent until the brokers refuse that.
    is_idempotence_refused: AtomicBool,
    /// The client keeps something of each for good.
    topics: Mutex<HashSet<String>>,
}

impl Outbox {
    pub fn new(kafka: Arc<dyn Kafka>, destination: Destination) -> Self {
        Self {
            kafka,
            destination,
            producer: Mutex::default(),
            is_idempotence_refused: false.into(),
            topics: Mutex::default(),
        }
    }

    fn producer(&self) -> super::Result<Arc<dyn Producer>> {
        let mut known = self.producer.lock();
        let producer = known.clone().map_or_else(|| self.kafka.producer(&self.settings()), Ok)?;
        Ok(known.insert(producer).clone())
    }

    fn settings(&self) -> ClientSettings {
        let mut settings = self.destination.client.clone();
        if settings.get(IDEMPOTENCE).is_empty() {
            settings.set(IDEMPOTENCE, (!self.is_idempotence_refused.load(Relaxed)).to_string());
        }
        if settings.get(IDEMPOTENCE) == "false" {
            // With more requests in flight, one that is tried again could be overtaken.
            settings.set("max.in.flight.requests.per.connection", "1");
        }
        settings
    }

    fn message(&self, event: Event) -> Result<Message, Unsendable> {
        let message = self.destination.message(event)?;
        let mut topics = self.topics.lock();
        if !topics.contains(&message.topic) {
            if topics.len() >= PRODUCED_TOPICS {
                return Err(Unsendable::TooManyTopics);
            }
            topics.insert(message.topic.clone());
        }
        Ok(message)
    }

    /// The outcome of each event of the batches, in order.
    pub async fn send(&self, batches: &[Batch]) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        let mut messages = Vec::new();
        let mut senders = Vec::new();
        for batch in batches {
            for (index, event) in (0..).zip(batch.events()) {
                let message = batch.rejection(index).map_or_else(
                    || self.message(event).map_err(|why| why.to_string()),
                    |earlier| Err(earlier.reason.clone()),
                );
                outcomes.push(message.map_or_else(Outcome::Rejected, |message| {
                    messages.push(message);
                    senders.push((outcomes.len(), event));
                    Outcome::Sent
                }));
            }
        }
        for ((index, event), result) in senders.into_iter().zip(self.produce(&messages).await) {
            if let Err(unsent) = result {
                outcomes[index] = self.destination.outcome(event, unsent);
            }
        }
        outcomes
    }

    async fn produce(&self, messages: &[Message]) -> Vec<Result<(), Unsent>> {
        let mut results = self.try_to_produce(messages).await;
        let is_refused =
            |result: &Result<(), Unsent>| result.as_ref().is_err_and(|own| own.blame == Blame::Idempotence);
        if !results.iter().any(is_refused) || !self.destination.client.get(IDEMPOTENCE).is_empty() {
            return results;
        }
        if !self.is_idempotence_refused.swap(true, Relaxed) {
            tracing::info!("{} takes no idempotent writes, so they are sent as Flume sends them", self.destination);
            *self.producer.lock() = None;
        }
        let refused: Vec<_> = (0..messages.len()).filter(|index| is_refused(&results[*index])).collect();
        let again: Vec<_> = refused.iter().map(|index| messages[*index].clone()).collect();
        for (index, result) in refused.into_iter().zip(self.try_to_produce(&again).await) {
            results[index] = result;
        }
        results
    }

    async fn try_to_produce(&self, messages: &[Message]) -> Vec<Result<(), Unsent>> {
        let producer = match self.producer() {
            Ok(producer) => producer,
            Err(error) => return vec![Err(Unsent { blame: Blame::Broker, why: error.0 }); messages.len()],
        };
        let mut results = producer.send(messages).await;
        // A broker refuses a whole batch for one of its records, so each that is blamed gets a try of its own.
        for (message, result) in messages.iter().zip(&mut results).filter(|_| messages.len() > 1) {
            if result.as_ref().is_err_and(|unsent| unsent.blame == Blame::Message) {
                *result = producer.send(std::slice::from_ref(message)).await.remove(0);
            }
        }
        let is_spent = |unsent: &Unsent| matches!(unsent.blame, Blame::Producer | Blame::Idempotence);
        if results.iter().any(|result| result.as_ref().is_err_and(is_spent)) {
            *self.producer.lock() = None;
        }
        results
    }
}
