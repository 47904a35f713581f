//! The consumer's side of librdkafka. Its calls block, so each runs on a thread for that.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use rdkafka::config::{ClientConfig, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientContext, Message, Offset, TopicPartitionList};
use tokio_util::sync::CancellationToken;

use super::{
    ByPartition, ClientSettings, Commit, Error, Fetched, Inspector, Member, Polled, Receiver, Result, TopicPartition,
};
use crate::limits::KAFKA_CALL;

pub(super) fn config(settings: &ClientSettings) -> ClientConfig {
    let mut config: ClientConfig = settings.0.clone().into_iter().collect();
    config.set_log_level(RDKafkaLogLevel::Warning);
    config
}

/// For a setting that is not secret, as the error may repeat its value.
pub fn check_setting(key: &str, value: &str) -> Result<()> {
    ClientConfig::new().set(key, value).create_native_config().map(drop).map_err(|error| match error {
        KafkaError::ClientConfig(_, why, ..) => Error(why.trim_end().to_owned()),
        error => Error(error.to_string()),
    })
}

/// The crate's own text has the value, which may be secret.
pub(super) fn cannot_create(error: KafkaError) -> Error {
    match error {
        KafkaError::ClientConfig(_, _, key, _) => {
            Error(format!("Kafka's client refuses its setting {key}. Correct it"))
        }
        error => Error(format!("{error}. Check the kafka.* keys")),
    }
}

/// What librdkafka tells on the side.
#[derive(Default)]
pub(super) struct Context {
    /// A call that times out does not say why.
    last_trouble: Mutex<Option<String>>,
    rebalance: Mutex<Option<Polled>>,
    /// Set from a revocation until the next poll answers it.
    is_revoked: AtomicBool,
}

impl Context {
    pub(super) fn explain(&self, error: &KafkaError) -> String {
        let cause = error.rdkafka_error_code().map_or_else(|| error.to_string(), |code| code.to_string());
        let trouble = self.last_trouble.lock().clone().map(|trouble| format!("; the last trouble was: {trouble}"));
        format!("{cause}{}", trouble.unwrap_or_default())
    }

    pub(super) fn has_worked(&self) {
        *self.last_trouble.lock() = None;
    }
}

impl ClientContext for Context {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        // One configuration serves several kinds of client, and each warns of the others' keys.
        if facility != "CONFWARN" {
            tracing::warn!("Kafka's client says: {message}");
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(Code::AllBrokersDown) {
            *self.last_trouble.lock() = Some(reason.to_owned());
        }
    }
}

impl ConsumerContext for Context {
    /// librdkafka neither fetches nor rejoins until a change is answered, which `read_from` or the next poll does.
    fn rebalance(&self, consumer: &BaseConsumer<Self>, kind: RDKafkaRespErr, partitions: &mut TopicPartitionList) {
        if consumer.subscription().is_ok_and(|topics| topics.count() == 0) {
            // The client is closing, and nobody else would answer.
            let _ = consumer.unassign();
        } else if kind == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
            *self.rebalance.lock() = Some(Polled::Assigned(offsets_in(partitions).into_keys().collect()));
        } else {
            self.is_revoked.store(true, Relaxed);
            *self.rebalance.lock() = Some(Polled::Revoked);
        }
    }
}

pub(super) struct Client(Arc<Handle>);

struct Handle {
    /// `None` only while it is dropped.
    consumer: Option<BaseConsumer<Context>>,
    servers: String,
    closed: CancellationToken,
}

impl Handle {
    fn consumer(&self) -> &BaseConsumer<Context> {
        self.consumer.as_ref().expect("it is not dropped yet")
    }
}

impl Drop for Handle {
    /// Leaving the group waits for the broker.
    fn drop(&mut self) {
        let (consumer, closed) = (self.consumer.take(), self.closed.clone().drop_guard());
        let _ = std::thread::Builder::new().spawn(move || {
            if let Some(consumer) = consumer {
                consumer.unsubscribe();
                let _ = consumer.unassign();
            }
            drop(closed);
        });
    }
}

fn offsets_in(list: &TopicPartitionList) -> ByPartition<Offset> {
    list.to_topic_map()
        .into_iter()
        .map(|((topic, partition), offset)| (TopicPartition { topic, partition }, offset))
        .collect()
}

/// Those that are numbers.
fn known_offsets(list: &TopicPartitionList) -> KafkaResult<ByPartition<i64>> {
    list.elements().iter().try_for_each(|element| element.error())?;
    let known =
        |(partition, offset)| if let Offset::Offset(offset) = offset { Some((partition, offset)) } else { None };
    Ok(offsets_in(list).into_iter().filter_map(known).collect())
}

fn list_of<'a>(offsets: impl IntoIterator<Item = (&'a TopicPartition, Offset)>) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (TopicPartition { topic, partition }, offset) in offsets {
        list.add_partition_offset(topic, *partition, offset).map_err(|error| Error(error.to_string()))?;
    }
    Ok(list)
}

impl Client {
    pub(super) fn inspector(settings: &ClientSettings) -> Result<Self> {
        let mut settings = settings.clone();
        // The crate makes no consumer's queue without a group, and a look must make no topic.
        settings.0.entry("group.id".to_owned()).or_insert_with(|| "millpond".to_owned());
        settings.set("allow.auto.create.topics", "false");
        Self::new(&settings)
    }

    pub(super) fn member(settings: &ClientSettings, topics: &[String]) -> Result<Self> {
        let (client, topics) = (Self::new(settings)?, topics.iter().map(String::as_str).collect::<Vec<_>>());
        client.0.consumer().subscribe(&topics).map_err(|error| Error(error.to_string()))?;
        Ok(client)
    }

    fn new(settings: &ClientSettings) -> Result<Self> {
        let consumer = config(settings).create_with_context(Context::default()).map_err(cannot_create)?;
        let servers = settings.servers().to_owned();
        Ok(Self(Arc::new(Handle { consumer: Some(consumer), servers, closed: CancellationToken::new() })))
    }

    async fn call<T: Send + 'static>(
        &self,
        what: &'static str,
        work: impl FnOnce(&BaseConsumer<Context>) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        let handle = self.0.clone();
        let call = move || work(handle.consumer()).map_err(|error| handle.consumer().context().explain(&error));
        // The crate unwraps in places that a broker's answer can reach.
        let result =
            tokio::task::spawn_blocking(call).await.unwrap_or_else(|_| Err("its client broke down".to_owned()));
        result.map_err(|why| {
            Error(format!(
                "cannot {what} at {}: {why}. Check the brokers, and the login and its rights",
                self.0.servers
            ))
        })
    }

    /// For a client that is no member, and so is never polled otherwise.
    async fn ask<T: Send + 'static>(
        &self,
        what: &'static str,
        work: impl FnOnce(&BaseConsumer<Context>) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        let call = self.call(what, |consumer| {
            let result = work(consumer);
            while consumer.poll(Duration::from_millis(if result.is_ok() { 1 } else { 20 })).is_some() {}
            result.inspect(|_| consumer.context().has_worked())
        });
        call.await
    }
}

#[async_trait]
impl Inspector for Client {
    async fn topics(&self, only: Option<&str>) -> Result<BTreeMap<String, i32>> {
        let only = only.map(str::to_owned);
        let topics = self.ask("look up topics", move |consumer| {
            let mut counts = BTreeMap::new();
            for topic in consumer.fetch_metadata(only.as_deref(), KAFKA_CALL)?.topics() {
                match topic.error().map(Code::from) {
                    None => _ = counts.insert(topic.name().to_owned(), topic.partitions().len() as i32),
                    Some(Code::UnknownTopicOrPartition) => {}
                    Some(code) => return Err(KafkaError::MetadataFetch(code)),
                }
            }
            Ok(counts)
        });
        topics.await
    }

    async fn bounds(&self, partitions: &[TopicPartition]) -> Result<ByPartition<Range<i64>>> {
        if partitions.is_empty() {
            return Ok(ByPartition::new());
        }
        let at = |offset| list_of(partitions.iter().map(|partition| (partition, offset)));
        let (first, last) = (at(Offset::Beginning)?, at(Offset::End)?);
        let bounds = self.ask("look up offsets", |consumer| {
            let starts = known_offsets(&consumer.offsets_for_times(first, KAFKA_CALL)?)?;
            let ends = known_offsets(&consumer.offsets_for_times(last, KAFKA_CALL)?)?;
            let both = |(partition, start)| ends.get(&partition).map(|end| (partition, start..*end));
            Ok(starts.into_iter().filter_map(both).collect())
        });
        bounds.await
    }

    async fn committed(&self, partitions: &[TopicPartition]) -> Result<ByPartition<Commit>> {
        if partitions.is_empty() {
            return Ok(ByPartition::new());
        }
        let list = list_of(partitions.iter().map(|partition| (partition, Offset::Invalid)))?;
        let committed = self.ask("read the group's offsets", |consumer| {
            let list = consumer.committed_offsets(list, KAFKA_CALL)?;
            let commit = |(own, offset): (TopicPartition, i64)| {
                let metadata = list.find_partition(&own.topic, own.partition)?.metadata().to_owned();
                Some((own, Commit { offset, metadata }))
            };
            Ok(known_offsets(&list)?.into_iter().filter_map(commit).collect())
        });
        committed.await
    }
}

fn show(message: &BorrowedMessage, receiver: &Receiver) -> bool {
    let header = |name: &str| {
        let headers = message.headers()?;
        // The crate panics at a name that is not UTF-8, and one record must not stop its partition.
        let get = |index| std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| headers.try_get(index))).ok()?;
        (0..headers.count()).rev().filter_map(get).find(|header| header.key == name)?.value
    };
    receiver(Fetched {
        topic: message.topic(),
        partition: message.partition(),
        offset: message.offset(),
        timestamp_ms: message.timestamp().to_millis(),
        key: message.key(),
        value: message.payload().unwrap_or_default(),
        header: &header,
    })
}

/// librdkafka mends these by itself, or goes on with the other topics.
fn passes(error: &KafkaError) -> bool {
    use Code::*;
    matches!(
        error,
        KafkaError::MessageConsumption(
            BrokerTransportFailure
                | AllBrokersDown
                | Resolve
                | OperationTimedOut
                | UnknownTopicOrPartition
                | TopicAuthorizationFailed
        )
    )
}

#[async_trait]
impl Member for Client {
    async fn poll(&self, receiver: Receiver, mut wait: Duration) -> Result<Polled> {
        let poll = self.call("read", move |consumer| {
            if consumer.context().is_revoked.swap(false, Relaxed) {
                consumer.unassign()?;
            }
            loop {
                match consumer.poll(std::mem::take(&mut wait)) {
                    Some(Ok(message)) if !show(&message, &receiver) => return Ok(Polled::Full),
                    Some(Err(error)) if !passes(&error) => return Err(error),
                    Some(_) => {}
                    None => match consumer.context().rebalance.lock().take() {
                        Some(change) => return Ok(change),
                        None => return Ok(Polled::Idle(known_offsets(&consumer.position()?).unwrap_or_default())),
                    },
                }
            }
        });
        poll.await
    }

    async fn read_from(&self, offsets: &ByPartition<i64>) -> Result<()> {
        let list = list_of(offsets.iter().map(|(partition, offset)| (partition, Offset::Offset(*offset))))?;
        // A partition stays paused through a rebalance.
        self.call("begin to read", move |consumer| consumer.assign(&list).and_then(|()| consumer.resume(&list))).await
    }

    async fn pause(&self, paused: bool) -> Result<()> {
        let pause = self.call("pause or resume", move |consumer| {
            if paused { consumer.pause(&consumer.assignment()?) } else { consumer.resume(&consumer.assignment()?) }
        });
        pause.await
    }

    async fn commit(&self, commits: &ByPartition<Commit>) -> Result<()> {
        let mut list = TopicPartitionList::new();
        for (TopicPartition { topic, partition }, Commit { offset, metadata }) in commits {
            let mut element = list.add_partition(topic, *partition);
            element.set_offset(Offset::Offset(*offset)).map_err(|error| Error(error.to_string()))?;
            element.set_metadata(metadata);
        }
        self.call("commit offsets", move |consumer| commit(consumer, &list)).await
    }

    async fn leave(self: Box<Self>) {
        let closed = self.0.closed.clone();
        drop(self);
        closed.cancelled().await;
    }
}

/// A plain commit counts as a success if any one partition has succeeded. So this reads the offsets back.
fn commit(consumer: &BaseConsumer<Context>, list: &TopicPartitionList) -> KafkaResult<()> {
    if consumer.assignment_lost() {
        return Err(KafkaError::ConsumerCommit(Code::AssignmentLost));
    }
    consumer.commit(list, CommitMode::Sync)?;
    if list.count() > 1
        && known_offsets(&consumer.committed_offsets(list.clone(), KAFKA_CALL)?)? != known_offsets(list)?
    {
        return Err(KafkaError::ConsumerCommit(Code::Partial));
    }
    consumer.context().has_worked();
    Ok(())
}
