//! What an operator can do with rejected events: put them into their channel again, or discard them.

use std::io;
use std::ops::Range;

use super::channel::{AppendError, Channel};
use super::reject_lines::{Choice, Line, Lines};
use super::rejecting;
use super::settings::Full;
use crate::disk::DiskFile;
use crate::event::BatchBuilder;
use crate::limits::{RETRY_BYTES, RETRY_EVENTS};

/// How many lines one step reads past, at most. Sinks that reject events wait meanwhile.
const STEP_BYTES: u64 = 8 * RETRY_BYTES as u64;

#[derive(Debug, thiserror::Error)]
pub enum RetryError {
    #[error("the reject file cannot be changed: {0}. Check the disk")]
    File(#[from] io::Error),
    #[error("the channel {0}")]
    Append(#[from] AppendError),
    #[error("the channel is full: {0}")]
    Full(Full),
}

/// What has become of the events of the last retry.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Retried {
    pub stored: u64,
    pub came_back: u64,
    pub on_their_way: u64,
}

/// Moves the chosen events from the reject file into the journal, with `headers` set. Whatever is killed and whenever,
/// each is in exactly one of the two. One retry at a time may run on a channel.
pub async fn retry(channel: &Channel, choice: &Choice, headers: &[(String, String)]) -> Result<(), RetryError> {
    *rejecting::turn(channel).await? = Default::default();
    // Events that come back are appended past this end.
    let log = channel.rejects.clone();
    let mut unread = 0..channel.env.offload(move || log.look()).await?;
    while !unread.is_empty() {
        if let Some(full @ Full::Disk(_)) = channel.full() {
            return Err(RetryError::Full(full));
        }
        // In this order, since a sink that holds a large record may be waiting to reject it.
        let (_memory, mut watch) = (channel.env.large_records.take().await, rejecting::turn(channel).await?);
        let (log, choice, headers) = (channel.rejects.clone(), choice.clone(), headers.to_vec());
        let step = channel.env.offload(move || read_step(&*log.begin()?, unread, &choice, &headers)).await?;
        unread = step.unread;
        if !step.lines.is_empty() {
            let record = channel.append_retried(step.batch.finish(), step.lines).await?;
            watch.numbers.insert_range(record.numbers());
        }
        rejecting::end_change(channel).await?;
    }
    rewrite(channel, |_| false).await.map(drop)
}

pub async fn retried(channel: &Channel) -> Retried {
    let watch = channel.rejecting.lock().await;
    let on_their_way = watch.numbers.intersection_len(channel.ledger().undelivered());
    Retried { stored: watch.numbers.len() - on_their_way - watch.came_back, came_back: watch.came_back, on_their_way }
}

/// Returns how many lines are gone. Those that are no rejected event go only with all others.
pub async fn discard(channel: &Channel, choice: Choice) -> Result<u64, RetryError> {
    rewrite(channel, move |line| line.content.as_ref().map_or(choice.is_all(), |line| choice.covers(line))).await
}

async fn rewrite(channel: &Channel, unwanted: impl Fn(&Line) -> bool + Send + 'static) -> Result<u64, RetryError> {
    let (_memory, _turn) = (channel.env.large_records.take().await, rejecting::turn(channel).await?);
    let log = channel.rejects.clone();
    Ok(channel.env.offload(move || log.rewrite(unwanted)).await?)
}

struct Step {
    batch: BatchBuilder,
    /// Where the events of the batch are in the file.
    lines: Vec<Range<u64>>,
    unread: Range<u64>,
}

fn read_step(
    file: &dyn DiskFile,
    unread: Range<u64>,
    choice: &Choice,
    headers: &[(String, String)],
) -> io::Result<Step> {
    let Range { start, end } = unread.start..unread.end.min(file.size()?);
    let (mut input, mut step) =
        (Lines::new(file, start..end), Step { batch: BatchBuilder::default(), lines: Vec::new(), unread: end..end });
    while let Some(Line { bytes, content }) = input.read()? {
        if let Some(mut line) = content.filter(|line| choice.covers(line))
            && let Some(body) = line.take_body()
        {
            line.headers.extend(headers.iter().cloned());
            step.batch.push(&line.headers.iter().collect::<Vec<_>>(), &body);
            step.lines.push(bytes.clone());
        }
        if step.batch.bytes.len() >= RETRY_BYTES || step.batch.count >= RETRY_EVENTS || bytes.end - start >= STEP_BYTES
        {
            step.unread.start = bytes.end;
            break;
        }
    }
    Ok(step)
}
