//! Retires the rejects of periods that a replay has written again.
//!
//! They are retried. That drops each event which the replay has read too, and stores one that today's configuration puts
//! into some other period. The retry keeps a copy of their lines, since Kafka may no longer have had their records.

use std::sync::Arc;

use super::keeper::Keeper;
use super::retry::{self, Options, Order, Source};
use crate::base::limits::LATELY;
use crate::journal::Section;
use crate::journal::rejects::{Choice, ChosenPeriods};
use crate::partition::PartitionTracker;

/// The replays whose rejects this channel has retired, by their path and name.
const RETIRED: Section<bool> = Section::new("replays");

/// Begins to do that, unless it is done or under way.
pub fn retire(keeper: &Arc<Keeper>, trackers: &[Arc<PartitionTracker>], sources: impl FnOnce() -> Vec<Source>) {
    let mut keys = Vec::new();
    let mut periods = Vec::new();
    for tracker in trackers {
        let replays = tracker.replays();
        if !replays.running.is_empty() {
            return;
        }
        for replayed in &replays.done {
            let key = format!("{} {}", tracker.path, replayed.name());
            if RETIRED.get(&keeper.channel.sections(), &key).is_none() {
                keys.push(key);
                let times = replayed.times.clone();
                periods.push(ChosenPeriods {
                    path: tracker.path.clone(),
                    times,
                    received_before: replayed.received_before,
                });
            }
        }
    }
    let Some(retiring) = keeper.retiring.clone().try_lock_owned().ok().filter(|_| !keys.is_empty()) else { return };
    let order = Order { choice: Choice { periods, ..Choice::default() }, retry: Some(Options::default()), file: None };
    let sources = sources();
    let channel = keeper.channel.clone();
    let keeper = keeper.clone();
    channel.spawn(async move {
        let _retiring = retiring;
        let result = retry::run(&keeper, &order, &sources).await;
        // A source keeps its channels open.
        drop(sources);
        match result {
            Ok(_) => keys.iter().for_each(|key| RETIRED.set(&mut keeper.channel.sections(), key, &true)),
            Err(error) => {
                tracing::warn!(
                    channel = keeper.channel.name,
                    "the rejects of replayed periods are retired later: {error}"
                );
                tokio::time::sleep(LATELY / 10).await;
            }
        }
    });
}
