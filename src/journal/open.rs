//! Opening a journal. Only the last segment is read, so a backlog of any size costs no time here.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::append::Tail;
use super::ledger::{Copies, Ledger, SaveError};
use super::segment::{Cursor, Segment};
use super::{Channel, JournalId, Kind, Settings, State};
use crate::disk::Disk;
use crate::env::Env;

const VERSION: u32 = 1;

impl Channel {
    pub fn open(env: &Env, settings: &Settings) -> io::Result<Arc<Self>> {
        let (disk, dir, name) = (&*env.disk, &*settings.dir, &settings.name);
        let directory = disk.lock(dir)?;
        let listing = disk.list(dir)?;
        let id = identify(env, dir, &listing)?;
        let mut segments = segments_in(&listing);
        let (mut copies, ledger, broken) = Copies::open(disk, dir, env.sizes.ledger as u64)?;
        match (&ledger, broken.first()) {
            (Some(_), Some(copy)) => {
                tracing::warn!(
                    channel = name,
                    copy,
                    "one copy of the ledger was not whole and is rewritten from the other. Nothing is affected"
                );
            }
            (None, _) if !segments.is_empty() => tracing::error!(
                channel = name,
                "both copies of the ledger in {} are lost, so every event in the journal is delivered, some perhaps a second \
                 time. To finish the files that were open, run `millpond recover --journal {id} PATH`",
                dir.display()
            ),
            _ => {}
        }
        let mut ledger = ledger.unwrap_or_default();
        let certain = ledger.certain;
        let missing = catch_up(disk, dir, &mut ledger, &segments)?;
        if missing > 0 {
            tracing::error!(channel = name, dir = %dir.display(), events = missing, "a segment of the journal is missing, and its undelivered events with it");
        }
        let mut end = ledger.next;
        for segment in segments.values_mut().rev() {
            if settings.kind == Kind::File && end > certain {
                // A killed process leaves records that were never synced, and they become readable now.
                disk.open(&segment.path(dir))?.sync()?;
            }
            (segment.events, end) = (end - segment.first, segment.first);
        }
        let reject_bytes = super::rejects::settle(disk, dir, ledger.rejects_len.take())?;
        copies.generation += 1;
        copies
            .write(&ledger.encode(copies.generation))
            .map_err(|(SaveError::Write(error) | SaveError::Sync(error))| error)?;
        directory.sync()?;

        let next = ledger.next;
        let state = State {
            limits: settings.limits,
            waiting: ledger.undelivered.clone(),
            ledger,
            change: 1,
            unpublished: 0,
            in_transit: Default::default(),
            holds: Default::default(),
            recent: BTreeMap::new(),
            recent_bytes: 0,
            segment_bytes: segments.values().map(|segment| segment.bytes).sum(),
            segments,
            active: None,
            reject_bytes,
            free_bytes: disk.free_bytes(dir)?,
        };
        let spares = listing.iter().filter(|(name, _)| name.ends_with(".spare")).map(|(name, _)| dir.join(name));
        let channel = Arc::new(Self {
            name: name.clone(),
            dir: dir.to_owned(),
            kind: settings.kind,
            id,
            env: env.clone(),
            stats: Default::default(),
            rejecting: Default::default(),
            saved: Arc::new((copies, 0).into()),
            synced: next.into(),
            cursor: Mutex::default(),
            tail: Mutex::new(Tail::new(next, spares.collect())),
            state: Mutex::new(state),
            unsure: certain..next,
            readable: Default::default(),
            room: Default::default(),
            closed: Default::default(),
            directory,
        });
        channel.stats.lost.add(missing);
        channel.spawn(channel.clone().keep_up());
        Ok(channel)
    }
}

/// Id and version are the name of an empty file, which cannot be torn.
fn identify(env: &Env, dir: &Path, listing: &[(String, u64)]) -> io::Result<JournalId> {
    let found = listing.iter().find_map(|(name, _)| {
        let (id, version) = name.strip_prefix("id-")?.split_once(".v")?;
        Some((u32::from_str_radix(id, 16).ok()?, version.parse::<u32>().ok()?))
    });
    match found {
        Some((id, VERSION)) => Ok(JournalId(id)),
        Some((_, version)) => Err(io::Error::other(format!(
            "it has format version {version}, and this release reads version {VERSION}. Run the release that wrote it"
        ))),
        None => {
            let id = JournalId(env.machine.random() as u32);
            env.disk.create(&dir.join(format!("id-{id}.v{VERSION}")))?;
            Ok(id)
        }
    }
}

fn segments_in(listing: &[(String, u64)]) -> BTreeMap<u64, Segment> {
    listing
        .iter()
        .filter_map(|(name, len)| Segment::from_name(name, *len))
        .map(|segment| (segment.first, segment))
        .collect()
}

/// Adds what was appended after the ledger's last save, and drops a torn tail. Returns the events that have no segment.
fn catch_up(disk: &dyn Disk, dir: &Path, ledger: &mut Ledger, segments: &BTreeMap<u64, Segment>) -> io::Result<u64> {
    let (first, end, floor) = match (segments.keys().next(), segments.values().next_back()) {
        (Some(first), Some(last)) => (*first, Cursor::open(disk, dir, last)?.end()?, last.first + 1),
        _ => (u64::MAX, 0, 0),
    };
    ledger.undelivered.insert_range(ledger.next.max(first).min(end)..end);
    ledger.undelivered.remove_range(end.max(ledger.certain)..);
    ledger.next = ledger.next.max(end).max(floor);
    Ok(ledger.undelivered.remove_range(..first))
}

/// How many undelivered events and unfinished files a journal has, without opening it for use.
pub fn undelivered_in(disk: &dyn Disk, dir: &Path) -> io::Result<(u64, usize)> {
    let mut ledger = Ledger::newest(disk, dir).unwrap_or_default();
    catch_up(disk, dir, &mut ledger, &segments_in(&disk.list(dir)?))?;
    Ok((ledger.undelivered.len(), ledger.files.values().filter(|file| file.safe_len > 0).count()))
}
