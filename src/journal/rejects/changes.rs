//! Changes of a reject file, one at a time. The ledger on disk knows of each before it begins, so a start can undo or
//! complete it.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::{MutexGuard, oneshot};

use super::file::{Change, RejectLog};
use super::lines::{Line, Lines, Part, Reject};
use super::{REPLACED_BY_REPLAY, RejectFile, counts};
use crate::base::budget::Charge;
use crate::base::disk::DiskFile;
use crate::base::event::RejectStage;
use crate::journal::accounts::Fate;
use crate::journal::channel::Channel;
use crate::journal::claim::Claim;
use crate::journal::ledger::{FileEntry, FileId, Ledger, Section, Transfer};

/// The change that has begun in each reject file, by the name of the file.
pub(in crate::journal) const CHANGES: Section<Change> = Section::new("reject-changes");

/// Undoes or completes, at a start, the change that a crash has broken off. It blocks.
pub(in crate::journal) fn resolve_at_start(log: &RejectLog, ledger: &mut Ledger) -> io::Result<()> {
    if let Some(change) = CHANGES.get(ledger.sections(), log.file.name()) {
        log.resolve(&change)?;
        CHANGES.remove(ledger.sections_mut(), log.file.name());
    }
    Ok(())
}

/// Appends to the file, and empties the claim, which holds those events. After an error both are as they were.
pub async fn append(
    channel: &Arc<Channel>,
    file: RejectFile,
    rejects: Vec<Reject>,
    claim: &mut Claim,
) -> io::Result<()> {
    let (done, outcome) = oneshot::channel();
    let own = channel.clone();
    let mut events = claim.take();
    // In a task of its own, so that it runs to its end whoever stops waiting.
    channel.spawn(async move {
        let result = write_rejects(&own, file, rejects, &mut events).await;
        let _ = done.send((result, events));
    });
    let (result, events) = outcome.await.map_err(|_| io::Error::other("the channel is closed"))?;
    claim.absorb(events);
    result
}

async fn write_rejects(channel: &Channel, file: RejectFile, rejects: Vec<Reject>, claim: &mut Claim) -> io::Result<()> {
    let name = channel.name.clone();
    let now_ms = channel.env.now_ms();
    let mut counts = counts::Changes::default();
    let of_sinks = rejects.iter().filter(|reject| reject.rejection.stage == RejectStage::Sink);
    for place in of_sinks.flat_map(|reject| &reject.rejection.counted_in) {
        counts.rejected(place);
    }
    let write = move |out: &mut dyn io::Write| rejects.iter().try_for_each(|reject| reject.write(&name, now_ms, out));
    let exclusive = Exclusive::take(channel, file).await?;
    exclusive.append(write).await?;
    // The claim keeps the periods of the events waiting until the rejects are counted.
    let mut claim = claim.take();
    let events = std::mem::take(claim.numbers());
    {
        let mut ledger = channel.ledger();
        CHANGES.remove(ledger.sections_mut(), file.name());
        ledger.rejected(&events);
        counts.apply(&mut ledger);
    }
    drop(claim);
    channel.ended(&events, if file == RejectFile::Unmatched { Fate::Unmatched } else { Fate::Rejected });
    exclusive.finish().await;
    Ok(())
}

/// Appends the lines of another file on the journal's disk to `to`, and returns where they are now. The caller must
/// be a task of the channel.
///
/// `original` is the file in a store that the lines were copied from. It enters the ledger as a file without events, in one
/// transition with the append. So the recovery deletes it, also after a restart, once the lines count here.
pub async fn append_file(
    channel: &Channel,
    to: RejectFile,
    from: PathBuf,
    original: FileEntry,
) -> io::Result<Imported> {
    let disk = channel.env.disk.clone();
    let write = move |out: &mut dyn io::Write| {
        let file = disk.open(&from)?;
        let mut input =
            io::BufReader::with_capacity(crate::base::limits::MIB, Part { file: &*file, bytes: 0..file.size()? });
        io::copy(&mut input, out)?;
        // An editor may have left the last line without one.
        out.write_all(b"\n")
    };
    let exclusive = Exclusive::take(channel, to).await?;
    let bytes = exclusive.append(write).await?;
    let original = {
        let mut ledger = channel.ledger();
        CHANGES.remove(ledger.sections_mut(), to.name());
        let id = ledger.file_planned(original);
        ledger.file_created(id);
        id
    };
    exclusive.finish().await;
    Ok(Imported { bytes, original })
}

pub struct Imported {
    pub bytes: Range<u64>,
    pub original: FileId,
}

/// The length of the file, with no append under way.
pub async fn measure(channel: &Channel, file: RejectFile) -> io::Result<u64> {
    let exclusive = Exclusive::take(channel, file).await?;
    let log = exclusive.log.clone();
    channel.env.offload(move || log.look()).await
}

/// Gives back the space of the lines that have been removed. The places of the other lines change.
pub async fn compact(channel: &Channel, file: RejectFile) -> io::Result<()> {
    let _memory = channel.env.room_for_large_buffer().await;
    let exclusive = Exclusive::take(channel, file).await?;
    let log = exclusive.log.clone();
    channel.env.offload(move || log.rewrite()).await?;
    channel.room.notify_waiters();
    Ok(())
}

/// Some consecutive lines of a reject file. Nothing else changes the file for as long as the window lives.
pub struct Window<'a> {
    exclusive: Exclusive<'a>,
    _memory: Charge,
    file: Arc<dyn DiskFile>,
    pub lines: Vec<Line>,
    /// What is left of the bytes that were asked for.
    pub unread: Range<u64>,
}

impl<'a> Window<'a> {
    /// Reads lines from the start of `bytes` on, until it has `most_bytes`. [`Self::close`] must follow.
    pub async fn open(channel: &'a Channel, file: RejectFile, bytes: Range<u64>, most_bytes: u64) -> io::Result<Self> {
        // In this order, since a sink that holds a large record may be waiting to reject it.
        let memory = channel.env.room_for_large_buffer().await;
        let exclusive = Exclusive::take(channel, file).await?;
        let log = exclusive.log.clone();
        let read = move || {
            let file = log.begin()?;
            let mut end = bytes.end.min(file.size()?);
            // An operator may have renamed the file since the last window, and its successor has other lines.
            if (1..end).contains(&bytes.start) && !file.read(bytes.start - 1, 2)?.contains(&b'\n') {
                end = bytes.start;
            }
            let mut input = Lines::new(&*file, bytes.start..end);
            let mut lines = Vec::new();
            let mut unread = end..end;
            while let Some(line) = input.read()? {
                let line_end = line.bytes.end;
                lines.push(line);
                if line_end - bytes.start >= most_bytes {
                    unread.start = line_end;
                    break;
                }
            }
            drop(input);
            io::Result::Ok((file, lines, unread))
        };
        let (file, lines, unread) = channel.env.offload(read).await?;
        Ok(Self { exclusive, _memory: memory, file, lines, unread })
    }

    pub async fn read_bytes(&self, bytes: Range<u64>) -> io::Result<Vec<u8>> {
        let file = self.file.clone();
        self.exclusive.channel.env.offload(move || file.read(bytes.start, (bytes.end - bytes.start) as usize)).await
    }

    /// Adds these lines to the file [`REPLACED_BY_REPLAY`], and returns once that is synced.
    pub async fn keep_copy(&self, lines: Vec<Range<u64>>) -> io::Result<()> {
        let Exclusive { channel, log, .. } = &self.exclusive;
        let log = Arc::clone(log);
        let file = self.file.clone();
        channel.env.offload(move || log.copy_lines(&*file, &joined(lines), REPLACED_BY_REPLAY)).await
    }

    /// The lines are gone for good once this returns, and `transfer` is committed in the same transition. If the disk fails,
    /// they are taken out of the file before anything else reads it, and the window must be closed.
    pub async fn remove(&self, lines: Vec<Range<u64>>, transfer: Option<Transfer>) -> io::Result<()> {
        let Exclusive { channel, log, .. } = &self.exclusive;
        {
            let mut ledger = channel.ledger();
            CHANGES.set(ledger.sections_mut(), log.file.name(), &Change::Remove { lines: joined(lines) });
            if let Some(transfer) = transfer {
                transfer.commit(&mut ledger);
            }
        }
        channel.save().await;
        self.exclusive.resolve().await
    }

    pub async fn close(self) {
        self.exclusive.finish().await;
    }
}

fn joined(mut lines: Vec<Range<u64>>) -> Vec<Range<u64>> {
    lines.dedup_by(|next, last| {
        let is_adjacent = last.end == next.start;
        if is_adjacent {
            last.end = next.end;
        }
        is_adjacent
    });
    lines
}

/// The right to change one reject file.
struct Exclusive<'a> {
    channel: &'a Channel,
    log: &'a Arc<RejectLog>,
    _guard: MutexGuard<'a, ()>,
}

impl<'a> Exclusive<'a> {
    /// Waits until the file is free, and resolves a change that has failed.
    async fn take(channel: &'a Channel, file: RejectFile) -> io::Result<Self> {
        let log = channel.reject_log(file);
        let exclusive = Self { channel, log, _guard: log.changing.lock().await };
        if exclusive.planned().is_some() {
            exclusive.end_change().await?;
        }
        Ok(exclusive)
    }

    fn planned(&self) -> Option<Change> {
        CHANGES.get(&self.channel.sections(), self.log.file.name())
    }

    /// Returns where the new bytes are. They count only once the change has been removed from the ledger.
    async fn append(
        &self,
        write: impl Fn(&mut dyn io::Write) -> io::Result<()> + Send + Sync + 'static,
    ) -> io::Result<Range<u64>> {
        let Self { channel, log, .. } = *self;
        let write = Arc::new(write);
        loop {
            let own = log.clone();
            let len = channel.env.offload(move || own.begin()?.size()).await?;
            CHANGES.set(&mut channel.sections(), log.file.name(), &Change::Append { len });
            channel.save().await;
            let own = log.clone();
            let write = write.clone();
            if let Some(end) = channel.env.offload(move || own.append(len, &*write)).await? {
                return Ok(len..end);
            }
            CHANGES.remove(&mut channel.sections(), log.file.name());
            self.end_change().await?;
        }
    }

    /// Does to the file what a start would do now.
    async fn resolve(&self) -> io::Result<()> {
        if let Some(change) = self.planned() {
            let log = self.log.clone();
            self.channel.env.offload(move || log.resolve(&change)).await?;
            CHANGES.remove(&mut self.channel.sections(), self.log.file.name());
        }
        Ok(())
    }

    async fn end_change(&self) -> io::Result<()> {
        self.resolve().await?;
        self.channel.save().await;
        let log = self.log.clone();
        self.channel.env.offload(move || log.end()).await
    }

    /// What has been committed counts, whether or not the file's second name can be removed.
    async fn finish(self) {
        let _ = self.end_change().await;
    }
}
