//! How far the whole group has read. Committed offsets tell that whoever has a partition, also while it changes hands.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tokio::time::{Instant, sleep};

use super::settings::Topics;
use super::shared::Shared;
use crate::kafka::{ByPartition, Error, Result, TopicPartition};
use crate::limits::{LAG_ROUND, LAG_SAMPLES, PATTERN_ROUND, VANISHED_PARTITION};

/// Where the partitions ended at past times, the oldest first.
#[derive(Default)]
struct Samples(VecDeque<Sample>);

struct Sample {
    /// From before the brokers were asked.
    time: Instant,
    ends: ByPartition<i64>,
}

impl Samples {
    fn add(&mut self, sample: Sample) {
        if self.0.len() >= LAG_SAMPLES {
            // Every second one goes, so a long lag costs only precision.
            let mut keep = false;
            self.0.retain(|_| {
                keep = !keep;
                keep
            });
        }
        self.0.push_back(sample);
    }

    /// The latest time whose ends have all been reached. A partition that `reached` lacks holds nothing up.
    fn passed(&mut self, reached: &ByPartition<i64>) -> Option<Instant> {
        let has_reached =
            |(partition, end): (&TopicPartition, &i64)| reached.get(partition).is_none_or(|offset| offset >= end);
        let last = self.0.iter().rposition(|sample| sample.ends.iter().all(has_reached))?;
        self.0.drain(..=last).next_back().map(|sample| sample.time)
    }
}

pub async fn run(shared: Arc<Shared>) {
    let pause = if matches!(shared.settings.topics, Topics::List(_)) { LAG_ROUND } else { PATTERN_ROUND };
    let rounds = async {
        let (mut samples, mut last_whole) = (Samples::default(), Instant::now());
        loop {
            let problem = round(&shared, &mut samples, &mut last_whole).await.err().map(|error| error.0);
            problem.iter().for_each(|problem| tracing::error!(source = shared.intake.name, "{problem}"));
            shared.state.lock().lag_problem = problem;
            sleep(pause).await;
        }
    };
    shared.stop.run_until_cancelled(rounds).await;
}

/// `last_whole` is the time of the last round that has seen every partition.
async fn round(shared: &Shared, samples: &mut Samples, last_whole: &mut Instant) -> Result<()> {
    let (inspector, time, topics) = (shared.inspector()?, Instant::now(), &shared.settings.topics);
    let mut counts = BTreeMap::new();
    match topics {
        Topics::List(names) => {
            for name in names {
                counts.extend(inspector.topics(Some(name)).await?);
            }
        }
        Topics::Pattern { .. } => {
            counts.extend(inspector.topics(None).await?.into_iter().filter(|(name, _)| topics.has(name)));
            shared.state.lock().topics = counts.keys().cloned().collect();
        }
    }
    let partitions = counts
        .iter()
        .flat_map(|(topic, count)| (0..*count).map(|partition| TopicPartition { topic: topic.clone(), partition }));
    let partitions: Vec<_> = partitions.collect();
    if let Some(error) = topics.missing_from(&counts) {
        return Err(error);
    }
    let is_listed = |known: &&TopicPartition| counts.get(&known.topic).is_some_and(|count| known.partition < *count);
    if let Some(vanished) = shared.state.lock().bounds.keys().find(|known| !is_listed(known))
        && last_whole.elapsed() < VANISHED_PARTITION
    {
        tracing::warn!(source = shared.intake.name, partition = %vanished, "the brokers no longer list a partition. Markers wait a while for it to return");
        return Ok(());
    }
    let bounds = inspector.bounds(&partitions).await?;
    if let Some(unknown) = partitions.iter().find(|partition| !bounds.contains_key(partition)) {
        return Err(Error(format!("no broker says where {unknown} ends. Check its leader")));
    }
    let committed = inspector.committed(&partitions).await?;
    // Nobody can read what retention has removed.
    let reached = |partition, start: i64| committed.get(partition).map_or(start, |commit| commit.offset.max(start));
    let reached: ByPartition<_> =
        bounds.iter().map(|(own, bounds)| (own.clone(), reached(own, bounds.start))).collect();
    samples.add(Sample { time, ends: bounds.iter().map(|(own, bounds)| (own.clone(), bounds.end)).collect() });

    let mut state = shared.state.lock();
    state.read_until = state.read_until.max(samples.passed(&reached));
    state.group_lag = Some(bounds.iter().map(|(own, bounds)| (bounds.end - reached[own]).max(0) as u64).sum());
    state.bounds = bounds;
    *last_whole = time;
    Ok(())
}
