//! Opening a journal. Of the segments only the last is scanned, and what is newer than the ledger,
//! so a backlog of any size costs no time here.

use std::io;
use std::path::Path;
use std::sync::Arc;

use super::channel::{Channel, Parts};
use super::delivery::Delivery;
use super::ledger::{self, Ledger, LedgerStore, RejectChange, Section, SharedLedger};
use super::log::{SegmentLog, segments_in};
use super::record::Record;
use super::rejects::file::{Change, RejectLog};
use super::rejects::{RejectFile, arrivals, changes};
use super::replies::{JournalMarks, Place, ReplyMarks};
use super::segment::{Cursor, Found};
use super::settings::{JournalId, Settings};
use super::stamp::{NEW_ID, Name, Stamp};
use super::{import, pending, reading, spill, upkeep};
use crate::base::disk::{Disk, Listed};
use crate::base::env::Env;

/// This section has one value, under the empty key.
const REPLY_MARKS: Section<Place> = Section::new("reply-marks");

/// Opens a journal, and blocks while it does. The directory stays locked for as long as the channel lives.
pub fn open(env: &Env, reply_marks: &Arc<ReplyMarks>, settings: &Settings) -> io::Result<Arc<Channel>> {
    let disk = &*env.disk;
    let dir = &*settings.dir;
    let directory = disk.lock(dir)?;
    let listing = disk.list(dir)?;

    let name = Name::find(&listing)?;
    spill::remove_leftovers(disk, dir, &listing)?;
    let mut reading = ledger::read(disk, dir)?;
    ledger::sync(disk, dir, &reading)?;
    let broken = reading.broken.first().copied().filter(|_| reading.ledger.is_some());
    let is_lost = reading.ledger.is_none() && !segments_in(&listing).is_empty();

    let mut ledger =
        reading.ledger.take().unwrap_or_else(|| if name.is_some() { Ledger::replacement() } else { Ledger::default() });
    let acknowledged_below = ledger.acknowledged_below();
    let known_below = ledger.next();
    let missing = catch_up(disk, dir, &mut ledger, &listing)?;
    if missing > 0 {
        tracing::error!(channel = settings.name, dir = %dir.display(), events = missing, "a segment of the journal is missing, and its undelivered events with it");
    }
    let undone_import = import::undo(&listing, &mut ledger);
    let marks = give_up_unanswered(reply_marks, settings, &mut ledger);
    let log = SegmentLog::open(env.disk.clone(), dir, &listing, ledger.next())?;
    let old_reject_change = ledger.take_old_reject_change();
    for sealed in log.sealed().iter().filter(|sealed| sealed.numbers.end > acknowledged_below) {
        // A killed process leaves records that were never synced, and they become readable now. Even in a `memory`
        // channel, the ledger must not save their bookmarks first.
        disk.open(&sealed.segment.path(dir))?.sync()?;
    }
    directory.sync()?;
    if !is_lost {
        pending::catch_up(&log, &mut ledger, known_below)?;
    }
    let rejects = RejectFile::ALL.map(|file| RejectLog::new(file, env.disk.clone(), directory.clone(), dir));
    if let Some(change) = old_reject_change {
        match change {
            RejectChange::Append { len } => rejects[0].resolve(&Change::Append { len })?,
            RejectChange::Retry { first, .. } if first >= acknowledged_below && record_at(&log, first)?.is_none() => {}
            RejectChange::Retry { lines, .. } => rejects[0].resolve(&Change::Remove { lines })?,
        }
    }
    for file in &rejects {
        changes::resolve_at_start(file, &mut ledger)?;
    }
    let is_copy = listing.iter().any(|file| file.name == NEW_ID);
    if is_copy {
        ledger.disowned();
    }
    // As late as can be, since an older release refuses the journal from here on.
    let stamp = Stamp::open(env, dir, directory.clone(), name)?;
    report(broken, is_lost, settings, stamp.id());
    let store = LedgerStore::open(disk, dir, env.sizes.ledger as u64, &reading, &mut ledger)?;
    rejects.iter().try_for_each(RejectLog::end)?;
    if let Some(marker) = undone_import {
        tracing::warn!(
            channel = settings.name,
            "an import did not finish, and is undone. Its events are still in Flume's files"
        );
        disk.remove(&dir.join(marker))?;
    }
    if is_copy {
        stamp.replace(stamp.id())?;
        disk.remove(&dir.join(NEW_ID))?;
    }
    directory.sync()?;
    ledger.belongs_to(stamp.id());

    let mut delivery = Delivery::new(ledger.unbound(), env.sizes.records_in_memory);
    delivery.rejects_wait(&(ledger.unbound() & ledger.rejected_at_intake()));
    for pending in ledger.pending() {
        delivery.inherited(pending.numbers.clone());
    }
    if let Some(first) = ledger.undelivered().min()
        && let Ok(Some(record)) = record_at(&log, first)
    {
        delivery.note_receipt(&record);
    }
    let maybe_torn = acknowledged_below..ledger.next();
    let ledger = SharedLedger::new(env.clone(), ledger, store);
    let parts =
        Parts { stamp, directory, ledger, delivery, log, rejects, reply_marks: reply_marks.clone(), marks, maybe_torn };
    let channel = Channel::start(env, settings, parts);
    channel.stats.lost.add(missing);
    channel.stats.lost_ledgers.add(is_lost.into());
    channel.rejects_arrived.notify_one();
    channel.spawn(arrivals::run(channel.clone()));
    channel.spawn(reading::run(channel.clone()));
    channel.spawn(upkeep::run(channel.clone()));
    Ok(channel)
}

/// Gives up the batches that the last run never answered, and ties the journal to the reply marks of this run. One save
/// of the ledger holds both, so the old marks never apply to a later record.
fn give_up_unanswered(reply_marks: &Arc<ReplyMarks>, settings: &Settings, ledger: &mut Ledger) -> JournalMarks {
    let last_place = REPLY_MARKS.get(ledger.sections(), "");
    let records = last_place.map(|place| reply_marks.unanswered(place, ledger.next())).unwrap_or_default();
    if !records.is_empty() {
        tracing::info!(
            channel = settings.name,
            batches = records.len(),
            "batches that the last run never answered are given up, as their senders send them again"
        );
    }
    for events in records {
        ledger.given_up(&events.collect());
    }
    let marks = reply_marks.join(ledger.next());
    REPLY_MARKS.set(ledger.sections_mut(), "", &marks.place());
    marks
}

/// The record that covers `number`, if it is whole.
fn record_at(log: &SegmentLog, number: u64) -> io::Result<Option<Record>> {
    let found = log.seek(&mut None, log.segment_of(number), number, u64::MAX)?;
    Ok(if let Found::Record(record) = found { Some(record) } else { None })
}

fn report(broken: Option<&str>, is_lost: bool, Settings { name, dir, .. }: &Settings, id: JournalId) {
    match broken {
        Some(copy) => {
            tracing::warn!(
                channel = name,
                copy,
                "one copy of the ledger was not whole and is rewritten from the other. Nothing is affected"
            );
        }
        None if is_lost => tracing::error!(
            channel = name,
            "both copies of the ledger in {} are lost, so every event in the journal is delivered, some perhaps a second \
            time. To finish the files that were open, run `millpond recover --journal {id} PATH`",
            dir.display()
        ),
        _ => {}
    }
}

/// Returns how many undelivered events have no segment.
pub(super) fn catch_up(disk: &dyn Disk, dir: &Path, ledger: &mut Ledger, listing: &[Listed]) -> io::Result<u64> {
    let segments = segments_in(listing);
    let Some((first, last)) = segments.keys().next().zip(segments.values().next_back()) else {
        return Ok(ledger.caught_up(None, 0));
    };
    let end = Cursor::open(disk, dir, last)?.end()?;
    Ok(ledger.caught_up(Some(*first..end), end.max(last.first + 1)))
}
