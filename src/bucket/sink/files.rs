//! When a sink opens, syncs and closes its files.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::Sink;
use crate::bucket::Numbering;
use crate::bucket::filling::Filling;
use crate::bucket::keeper::{MAX_CLOSING, Unfinished};
use crate::bucket::naming::opening_time;
use crate::bucket::route::Route;

use crate::format::Encoder;
use crate::journal::ledger::FileEntry;

const SYNC_AFTER: Duration = Duration::from_secs(1);
/// A small file gets its sync before the large ones once it has waited this long.
const STARVED: Duration = Duration::from_secs(30);

impl Sink {
    /// Units shrink as files multiply, so that their buffers fit the budget.
    pub(super) fn unit_bytes(&self) -> usize {
        let affordable = self.context.pool.share(self.channel.env.sizes.file_buffers) / 2 / self.open.max(1);
        self.settings.layout.unit_bytes().min(affordable.max(32 << 10))
    }

    fn memory_limit(&self) -> usize {
        let (pool, fixed) = (&self.context.pool, self.channel.env.sizes.store_budget);
        pool.share(fixed).max(fixed / 4)
            + (self.open * 2 * self.unit_bytes()).min(pool.share(self.channel.env.sizes.file_buffers))
    }

    pub(super) fn short_of_memory(&self) -> bool {
        self.budget.used() > self.memory_limit()
    }

    /// What files with queued units hold comes free by itself. The others give theirs up only at a sync or a close.
    pub(super) fn free_memory(&mut self) {
        let resting = self.files().filter(|(_, file)| file.progress.queued.load(Relaxed) == 0);
        let mut resting: Vec<_> = resting.map(|(index, file)| (file.progress.account.held(), index)).collect();
        let mut held: usize = resting.iter().map(|(bytes, _)| bytes).sum();
        let enough = self.memory_limit() / 4 * 3;
        resting.sort_unstable();
        while held > enough
            && let Some((bytes, index)) = resting.pop()
        {
            held -= bytes;
            match &mut self.router.buckets[index].file {
                Some(file) if !file.progress.cannot_sync.load(Relaxed) => file.sync(),
                _ => self.close(index),
            }
        }
    }

    fn files(&self) -> impl Iterator<Item = (usize, &Filling)> {
        let buckets =
            self.live.iter().filter_map(|(id, (_, index))| Some((id, *index, self.router.buckets.get(*index)?)));
        buckets.filter_map(|(id, index, bucket)| Some((index, bucket.file.as_deref().filter(|file| file.id == *id)?)))
    }

    /// Gives a bucket a new file. False if too many files are unfinished.
    pub(super) fn open_next(&mut self, index: usize, route: &Route) -> bool {
        let slots = self.channel.env.sizes.open_files;
        let pool = &self.context.pool;
        let affordable =
            slots.saturating_sub(pool.files.load(Relaxed) - self.live.len()).max(pool.share(slots) / 2).max(1);
        let max_open = self.settings.max_open_files.min(affordable);
        // The limit can fall below what is open, when a reload adds a sink.
        while self.open >= max_open
            && let Some((oldest, _)) = self.files().min_by_key(|(_, file)| file.last_use)
        {
            let remedy =
                if max_open == affordable { "the limit on open files (ulimit -n)" } else { "hdfs.maxOpenFiles" };
            tracing::warn!(
                sink = self.context.handle.name,
                limit = max_open,
                "too many buckets at once, so the least used files are closed early. Use fewer, or raise {remedy}"
            );
            self.close(oldest);
        }
        if self.live.len() - self.open >= MAX_CLOSING
            || self.live.len() > affordable + affordable / 16
            || self.context.keeper.is_swamped()
        {
            return false;
        }
        let previous = self.router.buckets[index].previous.take();
        let (entry, counter) = self.entry(index, previous, route);
        let hold = route.period_end.map(|end| Arc::new(self.channel.hold(end)));
        let id = self.context.keeper.enter(entry);
        self.fill(index, Unfinished { id, hold }, counter);
        true
    }

    fn entry(&mut self, index: usize, previous: Option<i64>, route: &Route) -> (FileEntry, i64) {
        let (settings, bucket, now_ms) = (&*self.settings, &self.router.buckets[index], self.channel.env.now_ms());
        self.series.1 += 1;
        let (stem, counter) = match settings.naming.numbering {
            Numbering::Clock => (bucket.stem.clone(), self.context.keeper.next_counter(&bucket.stem, previous)),
            Numbering::Series => (format!("{}{}-", bucket.stem, self.series.0), self.series.1),
            Numbering::OpeningTime(zone) => (format!("{}{}-", bucket.stem, opening_time(zone, now_ms)), self.series.1),
        };
        let (mut path, name) = settings.naming.names(&stem, counter, self.channel.id, bucket.late);
        if let Numbering::OpeningTime(_) = settings.naming.numbering {
            // Two starts within a second would repeat an in-use name.
            path =
                settings.naming.names(&format!("{}{}-", bucket.stem, self.series.0), counter, self.channel.id, false).0;
        }
        let diverted = bucket.late && settings.late.divert_to.is_some();
        let mut announce = self
            .track
            .as_ref()
            .filter(|_| !diverted)
            .and_then(|track| track.announcement(&bucket.directory, route.time_ms));
        if let Some(announcement) = announce.take_if(|_| !bucket.late) {
            self.channel.amend(|ledger| ledger.announce(announcement));
        }
        let entry = FileEntry {
            name: Some(name),
            trailer: settings.layout.trailer().to_vec(),
            period_end: route.period_end,
            announce,
            reopen: self.description().filter(|_| !bucket.late),
            ..FileEntry::new(settings.store.clone(), path, now_ms)
        };
        (entry, counter)
    }

    fn fill(&mut self, index: usize, file: Unfinished, counter: i64) -> &mut Filling {
        let (bucket, machine) = (&mut self.router.buckets[index], &self.channel.env.machine);
        let marker = (u128::from(machine.random()) << 64 | u128::from(machine.random())).to_le_bytes();
        let encoder = Encoder::new(self.settings.layout, bucket.schema.clone(), marker);
        self.live.insert(file.id, (bucket.stem.clone(), index));
        self.context.pool.files.fetch_add(1, Relaxed);
        self.open += 1;
        bucket.file.insert(Box::new(Filling::start(&self.context, &self.budget, file, encoder, counter)))
    }

    /// What a file must have been begun with for this sink to append to it.
    pub(super) fn description(&self) -> Option<String> {
        let (settings, naming) = (&*self.settings, &self.settings.naming);
        let format = settings.layout.reopens_as().filter(|_| settings.reopen)?;
        Some(format!("{format} {}/{} {}", settings.path(), naming.prefix, naming.ending))
    }

    /// Goes on with a file after cutting it, unless its bucket has another by now.
    pub(super) fn reopen(&mut self, file: Unfinished) {
        let keeper = self.context.keeper.clone();
        let Some(FileEntry { name: Some(name), fill, opened_ms, .. }) = keeper.entry(file.id) else { return };
        let index = self.router.bucket(name.stem, false, None);
        if self.router.buckets[index].file.is_some() || self.settings.rolls.full(fill) {
            return keeper.cure(file);
        }
        let age = Duration::from_millis((self.channel.env.now_ms() - opened_ms).max(0) as u64);
        let file = self.fill(index, file, name.counter);
        (file.fill, file.age_before) = (fill, age);
    }

    pub(super) fn close(&mut self, index: usize) {
        if let Some(file) = self.router.buckets[index].file.take() {
            self.open -= 1;
            file.close();
        }
    }

    /// `due` is also told whether the file holds late events.
    pub(super) fn close_where(&mut self, due: impl Fn(&Filling, bool) -> bool) {
        let due = self.files().filter(|(index, file)| due(file, self.router.buckets[*index].late));
        for index in due.map(|(index, _)| index).collect::<Vec<_>>() {
            self.close(index);
        }
    }

    pub(super) fn roll(&mut self, now: Instant) {
        let settings = self.settings.clone();
        // During a replay, closing early would make a file at every tick.
        let ended =
            self.track.as_ref().filter(|_| !self.parking.replaying()).map_or(i64::MIN, |track| track.close_until());
        let pinned = self.channel.pinned_below().unwrap_or(0);
        self.close_where(|file, late| {
            let age = now - file.opened + file.age_before;
            settings.rolls.due(age, now - file.appended)
                || late && age >= settings.late.roll_interval
                || file.period_end().is_some_and(|end| end <= ended)
                || file.first < pinned && file.progress.cannot_sync.load(Relaxed)
        });
    }

    pub(super) fn sync(&mut self, now: Instant) {
        let due = self.files().filter_map(|(index, file)| {
            let waited = now - file.dirty?.0;
            let possible = !file.progress.syncing.load(Relaxed) && !file.progress.cannot_sync.load(Relaxed);
            (waited >= SYNC_AFTER && possible).then(|| (Reverse((waited.max(STARVED), file.unsynced_bytes())), index))
        });
        let mut due: Vec<_> = due.collect();
        due.sort_unstable();
        for (_, index) in due.into_iter().take_while(|_| self.context.pool.timed_syncs.take()) {
            self.router.buckets[index].file.iter_mut().for_each(|file| file.sync());
        }
    }
}
