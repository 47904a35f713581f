//! Opening a journal. Of the segments only the last is scanned, so a backlog of any size costs no time here.

use std::io;
use std::path::Path;
use std::sync::Arc;

use super::channel::{Channel, Parts};
use super::delivery::Delivery;
use super::ledger::{self, Ledger, LedgerStore, Reading, SharedLedger};
use super::log::{SegmentLog, segments_in};
use super::rejects::RejectLog;
use super::segment::{Cursor, Found};
use super::settings::{JournalId, Kind, Settings};
use super::upkeep;
use crate::disk::{Directory, Disk, Listed};
use crate::env::Env;

const FORMAT: u32 = 2;

/// It blocks. The directory stays locked for as long as the channel lives.
pub fn open(env: &Env, settings: &Settings) -> io::Result<Arc<Channel>> {
    let (disk, dir) = (&*env.disk, &*settings.dir);
    let directory = disk.lock(dir)?;
    let listing = disk.list(dir)?;
    // Whatever can refuse the journal comes before the first change to it.
    let stamp = Stamp::find(&listing)?;
    let mut reading = ledger::read(disk, dir)?;
    let id = Stamp::renew(env, dir, &*directory, stamp)?;
    report(&reading, settings, id, !segments_in(&listing).is_empty());

    let mut ledger = reading.ledger.take().unwrap_or_default();
    let certain = ledger.certain();
    let missing = catch_up(disk, dir, &mut ledger, &listing)?;
    if missing > 0 {
        tracing::error!(channel = settings.name, dir = %dir.display(), events = missing, "a segment of the journal is missing, and its undelivered events with it");
    }
    let log = SegmentLog::open(env.disk.clone(), dir, &listing, ledger.next())?;
    for sealed in log.sealed().iter().filter(|sealed| settings.kind == Kind::File && sealed.numbers.end > certain) {
        // A killed process leaves records that were never synced, and they become readable now.
        disk.open(&sealed.segment.path(dir))?.sync()?;
    }
    let rejects = RejectLog::new(env.disk.clone(), directory.clone(), dir);
    if let Some(len) = ledger.rejects_len() {
        rejects.undo(len)?;
        ledger.rejected(&Default::default());
    }
    rejects.look()?;
    let store = LedgerStore::open(disk, dir, env.sizes.ledger as u64, &reading, &mut ledger)?;
    directory.sync()?;

    let mut delivery = Delivery::new(ledger.undelivered().clone(), env.sizes.records_in_memory);
    if let Some(first) = ledger.undelivered().min()
        && let Some(oldest) = log.sealed().iter().find(|sealed| sealed.numbers.contains(&first))
        && let Ok(Found::Record(record)) =
            Cursor::open(disk, dir, &oldest.segment).and_then(|mut cursor| cursor.seek(first, u64::MAX))
    {
        delivery.note_receipt(&record);
    }
    let unsure = certain..ledger.next();
    let ledger = SharedLedger::new(env.clone(), ledger, store);
    let channel = Channel::start(env, settings, Parts { id, directory, ledger, delivery, log, rejects, unsure });
    channel.stats.lost.add(missing);
    channel.spawn(upkeep::run(channel.clone()));
    Ok(channel)
}

fn report(reading: &Reading, Settings { name, dir, .. }: &Settings, id: JournalId, has_segments: bool) {
    match (&reading.ledger, reading.broken.first()) {
        (Some(_), Some(copy)) => {
            tracing::warn!(
                channel = name,
                copy,
                "one copy of the ledger was not whole and is rewritten from the other. Nothing is affected"
            );
        }
        (None, _) if has_segments => tracing::error!(
            channel = name,
            "both copies of the ledger in {} are lost, so every event in the journal is delivered, some perhaps a second \
            time. To finish the files that were open, run `millpond recover --journal {id} PATH`",
            dir.display()
        ),
        _ => {}
    }
}

/// The id and the format version are the name of an empty file, which cannot be torn.
#[derive(Clone, Copy)]
struct Stamp {
    id: JournalId,
    format: u32,
}

impl Stamp {
    fn name(self) -> String {
        format!("id-{}.v{}", self.id, self.format)
    }

    fn find(listing: &[Listed]) -> io::Result<Option<Self>> {
        let found = listing.iter().find_map(|file| {
            let (id, format) = file.name.strip_prefix("id-")?.split_once(".v")?;
            Some(Self { id: JournalId(u32::from_str_radix(id, 16).ok()?), format: format.parse().ok()? })
        });
        match found {
            Some(Self { format, .. }) if !(1..=FORMAT).contains(&format) => Err(io::Error::other(format!(
                "it has format version {format}, and this release reads up to version {FORMAT}. Run the release that wrote it"
            ))),
            found => Ok(found),
        }
    }

    /// The new name is on disk before anything of the new format is, so an older release never misreads the journal.
    fn renew(env: &Env, dir: &Path, directory: &dyn Directory, found: Option<Self>) -> io::Result<JournalId> {
        let stamp =
            Self { id: found.map_or_else(|| JournalId(env.machine.random() as u32), |found| found.id), format: FORMAT };
        match found {
            Some(Self { format: FORMAT, .. }) => return Ok(stamp.id),
            Some(old) => env.disk.rename(&dir.join(old.name()), &dir.join(stamp.name()))?,
            None => drop(env.disk.create(&dir.join(stamp.name()))?),
        }
        directory.sync().map(|()| stamp.id)
    }
}

/// Returns how many undelivered events have no segment.
fn catch_up(disk: &dyn Disk, dir: &Path, ledger: &mut Ledger, listing: &[Listed]) -> io::Result<u64> {
    let segments = segments_in(listing);
    let Some((first, last)) = segments.keys().next().zip(segments.values().next_back()) else {
        return Ok(ledger.caught_up(None, 0));
    };
    let end = Cursor::open(disk, dir, last)?.end()?;
    Ok(ledger.caught_up(Some(*first..end), end.max(last.first + 1)))
}

/// Reads a journal's ledger without opening the journal for use.
pub fn read_ledger(disk: &dyn Disk, dir: &Path) -> io::Result<Ledger> {
    Ok(ledger::read(disk, dir)?.ledger.unwrap_or_default())
}

pub struct Leftovers {
    pub events: u64,
    pub files: usize,
}

/// What a journal has not delivered or finished, without opening it for use.
pub fn leftovers_in(disk: &dyn Disk, dir: &Path) -> io::Result<Leftovers> {
    let mut ledger = read_ledger(disk, dir)?;
    catch_up(disk, dir, &mut ledger, &disk.list(dir)?)?;
    Ok(Leftovers {
        events: ledger.undelivered().len(),
        files: ledger.files().values().filter(|file| file.safe_len > 0).count(),
    })
}
