//! Changes of the reject file, one at a time. The ledger on disk knows of each before it begins, so a start can undo it.

use std::io;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::channel::Channel;
use super::claim::Claim;
use super::ledger::RejectChange;
use super::reject_lines::Reject;
use super::rejects::RetryWatch;

/// Appends to the reject file, and empties the claim, which holds those events. After an error it is as it was.
pub async fn append(channel: &Arc<Channel>, rejects: Vec<Reject>, claim: &mut Claim) -> io::Result<()> {
    // In a task of its own, so that it runs to its end whoever stops waiting.
    let (own, mut events, (done, outcome)) = (channel.clone(), claim.take(), oneshot::channel());
    channel.spawn(async move { drop(done.send((write(&own, rejects, &mut events).await, events))) });
    let (result, events) = outcome.await.map_err(|_| io::Error::other("the channel is closed"))?;
    claim.absorb(events);
    result
}

async fn write(channel: &Channel, rejects: Vec<Reject>, claim: &mut Claim) -> io::Result<()> {
    let (mut watch, rejects) = (turn(channel).await?, Arc::new(rejects));
    loop {
        let log = channel.rejects.clone();
        let len = channel.env.offload(move || log.begin()?.size()).await?;
        channel.ledger().reject_change_planned(RejectChange::Append { len });
        channel.save().await;
        let (log, rejects) = (channel.rejects.clone(), rejects.clone());
        if channel.env.offload(move || log.append(len, &rejects)).await? {
            break;
        }
        channel.ledger().reject_change_ended();
        end_change(channel).await?;
    }
    let events = std::mem::take(claim.take().numbers());
    channel.ledger().rejected(&events);
    watch.came_back += watch.numbers.intersection_len(&events);
    channel.stats.delivered.add(events.len());
    channel.stats.rejected.add(events.len());
    // The lines count whether or not the file's second name can be removed.
    let _ = end_change(channel).await;
    Ok(())
}

/// Waits until the reject file is free for a change, and resolves one that has failed.
pub(super) async fn turn(channel: &Channel) -> io::Result<tokio::sync::MutexGuard<'_, RetryWatch>> {
    let turn = channel.rejecting.lock().await;
    if channel.ledger().reject_change().is_some() {
        end_change(channel).await?;
    }
    Ok(turn)
}

/// Does to the reject file what a start would do now.
pub(super) async fn end_change(channel: &Channel) -> io::Result<()> {
    let (log, change) = (channel.rejects.clone(), channel.ledger().reject_change().cloned());
    if let Some(change) = change {
        channel.env.offload(move || log.resolve(&change)).await?;
        channel.ledger().reject_change_ended();
    }
    channel.save().await;
    let log = channel.rejects.clone();
    channel.env.offload(move || log.end()).await
}
