//! What a source does to a batch before any channel sees it: intercept, and divide it among the channels. No I/O.

use std::sync::atomic::AtomicUsize;

use super::event_time::BadTime;
use super::interceptor::{Context, Interceptor, Rejection, TimeOutcome};
use super::selector::{Division, Selector, Share, Target};
use crate::counter::{Counter, Latest};
use crate::event::{Batch, BatchBuilder, Draft};
use crate::limits::MIB;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The selector names them by index.
    pub channels: Vec<String>,
    pub interceptors: Vec<Interceptor>,
    pub selector: Selector,
    /// A sink writes headers, so they must be in Flume's order.
    pub orders_headers: bool,
    /// The channel for events that an interceptor gives up on. One copy is enough, as sending it again serves all.
    pub rejects_to: usize,
}

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Stats {
    pub filtered: Counter,
    pub unmatched: Counter,
    /// Copies that a full optional channel did not get.
    pub skipped: Counter,
    pub unreadable_times: Counter,
    pub distant_times: Counter,
    /// What was wrong with the last of these times.
    #[serde(default)]
    pub bad_time: Latest,
}

struct Intercepted {
    kept: Batch,
    /// Those that the source or an interceptor gave up on, as they arrived.
    rejected: Batch,
}

impl Settings {
    /// `turn` is where a load-balancing selector goes on.
    pub(super) fn divide(&self, batch: Batch, received_ms: i64, turn: &AtomicUsize, stats: &Stats) -> Vec<Share> {
        let Intercepted { kept, rejected } = self.intercept(batch, received_ms, stats);
        let Division { mut shares, unmatched } = self.selector.divide(kept, self.channels.len(), turn);
        stats.unmatched.add(unmatched);
        if unmatched > 0 {
            tracing::warn!(
                channels = self.channels.join(" "),
                "events match no channel and are dropped, as in Flume. Set selector.default to keep them"
            );
        }
        shares.push(Share { target: Target { channel: self.rejects_to, required: true }, batch: rejected });
        shares.retain(|share| share.batch.count > 0);
        shares
    }

    fn intercept(&self, batch: Batch, received_ms: i64, stats: &Stats) -> Intercepted {
        if self.interceptors.is_empty() && !self.orders_headers && batch.rejected.is_empty() {
            return Intercepted { kept: batch, rejected: Batch::default() };
        }
        let stamp = received_ms.to_string();
        let context = Context { received_ms, stamp: &stamp, max_bytes: batch.bytes.len() * 2 + 32 * MIB };
        let (mut kept, mut rejected, mut draft) = (BatchBuilder::default(), BatchBuilder::default(), Draft::default());
        kept.bytes.reserve(batch.bytes.len() + batch.count as usize * 24 * self.interceptors.len());
        let mut last_bad_time = None;
        for (index, event) in (0..).zip(batch.events()) {
            if let Some(reason) = batch.rejection(index) {
                rejected.copy_rejected(event, reason.to_owned());
                continue;
            }
            let mut time_outcome = None;
            let outcome = draft
                .load(event)
                .map_err(Rejection::from)
                .and_then(|()| self.apply(&mut draft, &context, &mut time_outcome));
            match outcome {
                Ok(true) if kept.bytes.len() > context.max_bytes => {
                    rejected.copy_rejected(event, Rejection::BatchTooLarge.to_string())
                }
                Ok(true) => kept.push(&draft.headers, &draft.body),
                Ok(false) => {}
                Err(why) => rejected.copy_rejected(event, why.to_string()),
            }
            if let Some(Err(why)) = time_outcome {
                if matches!(why, BadTime::Distant { .. }) { &stats.distant_times } else { &stats.unreadable_times }
                    .add(1);
                last_bad_time = Some(why);
            }
        }
        if let Some(why) = last_bad_time {
            tracing::warn!(
                channels = self.channels.join(" "),
                "event_time has no time for an event: {why}. Check its keys against that line"
            );
            stats.bad_time.replace(Some(why.to_string()));
        }
        stats.filtered.add((batch.count - kept.count - rejected.count).into());
        if kept.bytes.len() < kept.bytes.capacity() / 4 * 3 {
            kept.bytes.shrink_to_fit();
        }
        Intercepted { kept: kept.finish(), rejected: rejected.finish() }
    }

    fn apply<'a>(
        &'a self,
        draft: &mut Draft<'a>,
        context: &Context<'a>,
        time_outcome: &mut TimeOutcome,
    ) -> Result<bool, Rejection> {
        let map = self.orders_headers.then(|| draft.order_as_received());
        for interceptor in &self.interceptors {
            if !interceptor.apply(draft, context, time_outcome)? {
                return Ok(false);
            }
        }
        map.into_iter().for_each(|map| draft.order_as(map));
        Ok(true)
    }
}
