//! Kafka, as narrow as sources, channels and sinks need it. The simulation passes a fake.
#![cfg_attr(not(feature = "kafka"), allow(dead_code, reason = "some of it serves only the real client"))]

#[cfg(feature = "kafka")]
mod client;
mod outbox;
#[cfg(feature = "kafka")]
mod producer;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

#[cfg(feature = "kafka")]
pub use client::check_setting;
pub use outbox::{Destination, HeaderCopy, Outbox, Outcome};

pub const NOT_BUILT: &str = "this binary is built without Kafka";

pub type Result<T> = std::result::Result<T, Error>;

/// Cause and remedy, on one line. It never proves that a commit has failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

/// By librdkafka's names.
#[derive(Clone, Default, PartialEq)]
pub struct ClientSettings(pub BTreeMap<String, String>);

impl ClientSettings {
    pub fn get(&self, key: &str) -> &str {
        self.0.get(key).map_or("", String::as_str)
    }

    pub fn set(&mut self, key: &str, value: impl Into<String>) {
        self.0.insert(key.to_owned(), value.into());
    }

    pub fn servers(&self) -> &str {
        self.get("bootstrap.servers")
    }
}

/// The rest may be secret.
impl fmt::Debug for ClientSettings {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.servers().fmt(out)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TopicPartition {
    pub topic: String,
    pub partition: i32,
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}-{}", self.topic, self.partition)
    }
}

pub type ByPartition<T> = BTreeMap<TopicPartition, T>;

/// Where the events of a journal's record were read.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub group: String,
    pub partition: TopicPartition,
    /// The offset behind them.
    pub end: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Commit {
    pub offset: i64,
    pub metadata: String,
}

/// A record as it was fetched.
pub struct Fetched<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub offset: i64,
    pub timestamp_ms: Option<i64>,
    pub key: Option<&'a [u8]>,
    pub value: &'a [u8],
    /// The last value of one of its headers.
    pub header: &'a dyn Fn(&str) -> Option<&'a [u8]>,
}

/// It is shown each record on the thread that polls, and returns false when it wants no more.
pub type Receiver = Arc<dyn Fn(Fetched) -> bool + Send + Sync>;

pub enum Polled {
    /// The receiver wants no more.
    Full,
    /// No more records have come in time. With each partition that has been read, the offset that is next. It may lie
    /// past the last record, behind the markers of transactions.
    Idle(ByPartition<i64>),
    /// The group has a new generation, so no commit of an earlier one can take effect any more. Nothing is fetched until
    /// [`Member::read_from`].
    Assigned(Vec<TopicPartition>),
    /// The member keeps its generation until the next poll, so a commit that is on its way stays one of that generation.
    Revoked,
}

pub trait Kafka: Send + Sync {
    /// None of these waits for a broker.
    fn inspector(&self, settings: &ClientSettings) -> Result<Arc<dyn Inspector>>;
    fn join(&self, settings: &ClientSettings, topics: &[String]) -> Result<Box<dyn Member>>;
    fn producer(&self, settings: &ClientSettings) -> Result<Arc<dyn Producer>>;
}

/// It looks at topics and at a group, and is no member.
#[async_trait]
pub trait Inspector: Send + Sync {
    /// The number of partitions of one topic, or of all. A topic that does not exist is left out.
    async fn topics(&self, only: Option<&str>) -> Result<BTreeMap<String, i32>>;
    /// The offsets that each still has.
    async fn bounds(&self, partitions: &[TopicPartition]) -> Result<ByPartition<Range<i64>>>;
    /// A partition without a commit is left out.
    async fn committed(&self, partitions: &[TopicPartition]) -> Result<ByPartition<Commit>>;
}

/// A member of a group. Its assignment, and the generation of its commits, change only through [`Self::poll`]. After an
/// error it is only to leave.
#[async_trait]
pub trait Member: Send + Sync {
    /// Waits up to `wait` for the first record.
    async fn poll(&self, receiver: Receiver, wait: Duration) -> Result<Polled>;
    /// The answer to [`Polled::Assigned`].
    async fn read_from(&self, offsets: &ByPartition<i64>) -> Result<()>;
    async fn pause(&self, paused: bool) -> Result<()>;
    async fn commit(&self, commits: &ByPartition<Commit>) -> Result<()>;
    /// Dropping it does the same, without waiting.
    async fn leave(self: Box<Self>);
}

pub struct Message {
    pub topic: String,
    /// Without it, the key chooses.
    pub partition: Option<i32>,
    pub key: Option<Vec<u8>>,
    pub value: Vec<u8>,
    pub timestamp_ms: Option<i64>,
    pub headers: Vec<MessageHeader>,
}

pub struct MessageHeader {
    pub name: String,
    pub value: Vec<u8>,
}

#[derive(Clone, Debug)]
pub struct Unsent {
    pub blame: Blame,
    pub why: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blame {
    /// No broker will ever take it.
    Message,
    Topic,
    Partition,
    /// It may be in its topic all the same.
    Broker,
    /// The same, and the producer is of no more use.
    Producer,
}

#[async_trait]
pub trait Producer: Send + Sync {
    /// Returns once each has been acknowledged or has failed.
    async fn send(&self, messages: &[Message]) -> Vec<std::result::Result<(), Unsent>>;
}

pub struct RealKafka;

#[cfg(feature = "kafka")]
impl Kafka for RealKafka {
    fn inspector(&self, settings: &ClientSettings) -> Result<Arc<dyn Inspector>> {
        Ok(Arc::new(client::Client::inspector(settings)?))
    }

    fn join(&self, settings: &ClientSettings, topics: &[String]) -> Result<Box<dyn Member>> {
        Ok(Box::new(client::Client::member(settings, topics)?))
    }

    fn producer(&self, settings: &ClientSettings) -> Result<Arc<dyn Producer>> {
        Ok(Arc::new(producer::RealProducer::new(settings)?))
    }
}

#[cfg(not(feature = "kafka"))]
impl Kafka for RealKafka {
    fn inspector(&self, _: &ClientSettings) -> Result<Arc<dyn Inspector>> {
        Err(Error(NOT_BUILT.to_owned()))
    }

    fn join(&self, _: &ClientSettings, _: &[String]) -> Result<Box<dyn Member>> {
        Err(Error(NOT_BUILT.to_owned()))
    }

    fn producer(&self, _: &ClientSettings) -> Result<Arc<dyn Producer>> {
        Err(Error(NOT_BUILT.to_owned()))
    }
}

#[cfg(not(feature = "kafka"))]
pub fn check_setting(_: &str, _: &str) -> Result<()> {
    Ok(())
}

pub fn is_topic_name(name: &str) -> bool {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    (1..250).contains(&name.len()) && name.bytes().all(is_legal) && !matches!(name, "." | "..")
}
