//! Appending a batch to all its required channels, or to none.
//!
//! A share is the part of a batch that the selector has given to one channel. A source answers OK only with the
//! [`Receipt`] that [`Batcher::append_all`] returns, and then lets the receipt publish the records to the sinks.

use futures::future::join_all;

use super::arrival::Transaction;
use super::receipt::Observation;
use super::shares::{Content, Share};
use super::{Arrival, Batcher, Inlet, Part, Receipt, Refusal, Way};
use crate::base::event::{BatchBuilder, RejectStage, Rejection};
use crate::journal::{Appended, Full, Origin, Provenance};
use crate::net::kafka::Outcome;

impl Batcher {
    /// Appends all shares, or none.
    pub(super) async fn append_all(
        &self,
        mut shares: Vec<Share>,
        transaction: &Transaction,
    ) -> Result<Receipt, Refusal> {
        let Transaction { arrival, call, .. } = transaction;
        let is_for_topic =
            |share: &mut Share| share.content == Content::Events && self.ways[share.channel].outbox.is_some();
        let for_topics: Vec<_> = shares.extract_if(.., is_for_topic).collect();
        let mut receipt = Receipt { call: call.clone(), ..Receipt::default() };
        let steps = async {
            self.append_to_journals(shares, transaction, &mut receipt).await?;
            // The disk may have kept the sender waiting for longer than it was willing to.
            if arrival.abandoned.as_ref().is_some_and(|ask| ask()) {
                return Err(Refusal::Abandoned);
            }
            // Topics are written last, since a topic cannot give events back.
            let mut rejects = Vec::new();
            let events: u64 = for_topics.iter().map(|share| u64::from(share.part.batch.count)).sum();
            for outcome in join_all(for_topics.into_iter().map(|share| self.produce(share))).await {
                rejects.extend(outcome?);
            }
            receipt.produced = events - rejects.iter().map(|share| u64::from(share.part.batch.count)).sum::<u64>();
            self.append_to_journals(rejects, transaction, &mut receipt).await
        };
        if let Err(refusal) = steps.await {
            join_all(receipt.records.into_iter().map(Appended::cancel)).await;
            return Err(refusal);
        }
        Ok(receipt)
    }

    /// Waits for room in all channels, and then appends to all at once. After an error, too, the receipt has every record that was appended.
    async fn append_to_journals(
        &self,
        shares: Vec<Share>,
        Transaction { arrival, has_stand_in_times, bookmarks, .. }: &Transaction,
        receipt: &mut Receipt,
    ) -> Result<(), Refusal> {
        for share in &shares {
            let inlet = &self.ways[share.channel].inlet;
            // The trackers see the batch before the wait for room, while it is in the processor's cache, and because a
            // refused sender can be behind too. A retry says nothing about any sender.
            if share.content == Content::Events && arrival.retry.is_none() {
                for tracker in inlet.trackers.read().iter() {
                    let mut observed = tracker.observe(&share.part.batch, share.part.received_ms, *has_stand_in_times);
                    observed.is_spoken_for = arrival.speaks_for_its_senders;
                    receipt.observations.push(Observation { tracker: tracker.clone(), observed });
                }
            }
            inlet.channel.stats.put_attempts.add(share.part.batch.events_for_channel());
            let refusal = |full| Refusal::Full { channel: inlet.channel.name.clone(), full };
            admit(inlet, share, arrival).await.map_err(refusal)?;
        }
        let appends =
            shares.into_iter().map(|Share { channel, part: Part { batch, received_ms, origin, .. }, .. }| {
                let Way { inlet, outbox } = &self.ways[channel];
                // A Kafka source settles no record in the journal of a Kafka channel, which gets its events at least once.
                let origin = origin.filter(|origin| outbox.is_none() || matches!(origin, Origin::Transfer(_)));
                let provenance = Provenance {
                    origin,
                    bookmarks: bookmarks.clone(),
                    call: receipt.call.clone(),
                    abandoned: arrival.abandoned.clone(),
                };
                let appended = inlet.channel.append(batch, received_ms, provenance);
                async { appended.await.map_err(|error| Refusal::Append { channel: inlet.channel.name.clone(), error }) }
            });
        let mut result = Ok(());
        for outcome in join_all(appends).await {
            match outcome {
                Ok(record) => receipt.records.push(record),
                Err(refusal) => result = Err(refusal),
            }
        }
        result
    }

    /// Sends a share to the topic of its Kafka channel. Returns the events that the topic will never take, if any.
    async fn produce(&self, Share { channel, part, .. }: Share) -> Result<Option<Share>, Refusal> {
        let outbox = self.ways[channel].outbox.as_ref().expect("only such shares come here");
        let outcomes = outbox.send(std::slice::from_ref(&part.batch)).await;
        let mut rejected = BatchBuilder::default();
        for (event, outcome) in part.batch.events().zip(outcomes) {
            match outcome {
                Outcome::Sent => {}
                Outcome::Failed(why) => {
                    return Err(Refusal::Kafka { channel: self.settings.channels[channel].clone(), why });
                }
                Outcome::Rejected(reason) => rejected.copy_rejected(event, Rejection::at(RejectStage::Topic, reason)),
            }
        }
        let part = Part { batch: rejected.finish(), ..part };
        Ok((part.batch.count > 0).then_some(Share { channel, content: Content::Rejects, part }))
    }
}

async fn admit(inlet: &Inlet, share: &Share, arrival: &Arrival) -> Result<(), Full> {
    let channel = &inlet.channel;
    match share.content {
        // Their bytes only move from one file of this machine to another.
        _ if arrival.retry.is_some() => channel.lacks_disk().map_or(Ok(()), Err),
        _ if arrival.is_last_copy => channel.lacks_disk().map_or(Ok(()), Err),
        Content::Events => inlet.admit(&share.part.batch, share.part.received_ms, arrival).await,
        Content::Rejects => inlet.admit_rejects(arrival).await,
        // The channel for unmatched events was chosen for having room.
        Content::Unmatched => Ok(()),
        Content::Note => channel.lacks_disk().map_or(Ok(()), Err),
    }
}
