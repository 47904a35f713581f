//! When a file rolls, syncs or gives up its memory. Plain functions of the facts and of `now`.

use std::cmp::Reverse;
use std::time::Duration;

use tokio::time::Instant;

use crate::base::limits::{KIB, LARGEST_FILE, SYNC_AFTER, SYNC_STARVED};
use crate::journal::Fill;
use crate::store::Safety;

/// Spilling smaller units would cost far more than their events, however many files share the buffers.
const SMALLEST_UNIT: usize = 5 * KIB;

/// The roll rules of the configuration.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rolls {
    pub interval: Option<Duration>,
    pub idle: Option<Duration>,
    pub count: Option<u64>,
    pub body_bytes: Option<u64>,
}

/// What the rules know of one open file.
#[derive(Clone, Copy, Debug)]
pub struct Facts {
    pub opened: Instant,
    /// The age of a reopened file at `opened`.
    pub age_before: Duration,
    pub appended: Instant,
    pub late: bool,
    /// The earliest period that waits for the file.
    pub period_end: Option<i64>,
    /// The lowest number of any event in the file.
    pub first_number: u64,
    /// The lowest number of the events that no sync has begun for.
    pub first_unsynced: u64,
    /// Since when the file has had events that no sync has begun for.
    pub dirty_since: Option<Instant>,
    pub unsynced_bytes: usize,
    pub safety: Safety,
    /// The bytes that are spilled, and those that have been written ahead.
    pub file_bytes: u64,
    pub has_lost_spill: bool,
    /// A job is writing the file's units to the store or to its spill, and so will free memory.
    pub writing: bool,
    /// A sync has been asked for, and has not ended.
    pub syncing: bool,
    pub memory: usize,
}

/// What makes files roll besides their own age.
#[derive(Clone, Copy)]
pub struct Pressure {
    pub late_roll_interval: Duration,
    /// The file gets no more events, as its period has ended.
    pub period_ended: bool,
    /// Events below this number pin a segment of a journal that is short of space.
    pub pinned_below: u64,
}

#[derive(Debug, PartialEq)]
pub enum RollReason {
    Interval,
    Idle,
    Late,
    PeriodEnded,
    PinsJournal,
    TooLarge,
    /// The close will fail, and gives the file's other events back to the sink.
    SpillLost,
}

impl Rolls {
    #[inline]
    pub(super) fn is_full(&self, fill: Fill) -> bool {
        self.count.is_some_and(|count| fill.events >= count)
            || self.body_bytes.is_some_and(|size| fill.body_bytes >= size)
    }

    pub(super) fn due(&self, file: &Facts, pressure: Pressure, now: Instant) -> Option<RollReason> {
        let age = now - file.opened + file.age_before;
        if self.interval.is_some_and(|interval| age >= interval) {
            Some(RollReason::Interval)
        } else if self.idle.is_some_and(|limit| now - file.appended >= limit) {
            Some(RollReason::Idle)
        } else if file.late && age >= pressure.late_roll_interval {
            Some(RollReason::Late)
        } else if pressure.period_ended {
            Some(RollReason::PeriodEnded)
        } else if file.has_lost_spill {
            Some(RollReason::SpillLost)
        } else if file.file_bytes >= LARGEST_FILE {
            Some(RollReason::TooLarge)
        } else {
            (file.safety == Safety::AtClose && file.first_number < pressure.pinned_below)
                .then_some(RollReason::PinsJournal)
        }
    }
}

impl Facts {
    /// Whether only a sync of this file keeps a journal that is short of space from freeing its oldest segment.
    pub fn needs_sync_for_space(&self, pinned_below: u64) -> bool {
        self.safety == Safety::BySync && self.first_unsynced < pinned_below
    }
}

/// The files that are due for a sync, the most urgent first: those that have starved, and then the largest.
pub fn due_syncs(files: impl Iterator<Item = (usize, Facts)>, now: Instant) -> Vec<usize> {
    let due = files.filter_map(|(key, file)| {
        let waited = now - file.dirty_since?;
        let possible = !file.syncing && file.safety == Safety::BySync;
        (waited >= SYNC_AFTER && possible).then_some((Reverse((waited.max(SYNC_STARVED), file.unsynced_bytes)), key))
    });
    let mut due: Vec<_> = due.collect();
    due.sort_unstable();
    due.into_iter().map(|(_, key)| key).collect()
}

/// The files that must give up their memory, largest first. Afterwards the files for which no job is running hold at
/// most three quarters of `limit`.
pub fn to_relieve(files: impl Iterator<Item = (usize, Facts)>, limit: usize) -> Vec<usize> {
    let mut resting: Vec<_> = files.filter(|(_, file)| !file.writing).map(|(key, file)| (file.memory, key)).collect();
    let mut held = resting.iter().map(|(bytes, _)| bytes).sum::<usize>();
    let mut chosen = Vec::new();
    resting.sort_unstable();
    while held > limit / 4 * 3
        && let Some((bytes, key)) = resting.pop()
    {
        held -= bytes;
        chosen.push(key);
    }
    chosen
}

/// One sink's part of the memory of the process.
#[derive(Clone, Copy)]
pub struct MemoryShare {
    /// The memory for units that are on their way to the store or to a spill.
    pub fixed: usize,
    /// The memory for the units that are being filled.
    pub file_buffers: usize,
    /// What the format would like a unit to hold.
    pub largest_unit: usize,
    /// How many units there may be: one for each file to fill, and one more on its way for each streamed file.
    pub units: usize,
}

impl MemoryShare {
    /// Units shrink as files multiply, so that they fit the buffers.
    pub fn unit_bytes(self) -> usize {
        self.largest_unit.min((self.file_buffers / self.units.max(1)).max(SMALLEST_UNIT))
    }

    /// How much of the memory that stalled files hold does not count against the limit.
    pub fn for_stalled_files(self) -> usize {
        2 * self.fixed
    }

    pub fn limit(self) -> usize {
        self.fixed + (self.units * self.unit_bytes()).min(3 * self.file_buffers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::limits::MIB;

    const SECOND: Duration = Duration::from_secs(1);

    fn file(now: Instant) -> Facts {
        Facts {
            opened: now,
            age_before: Duration::ZERO,
            appended: now,
            late: false,
            period_end: Some(100),
            first_number: 5,
            first_unsynced: 5,
            dirty_since: Some(now),
            unsynced_bytes: 1,
            safety: Safety::BySync,
            writing: false,
            file_bytes: 0,
            has_lost_spill: false,
            syncing: false,
            memory: 0,
        }
    }

    #[test]
    fn each_rule_rolls_a_file_at_its_moment_and_no_sooner() {
        let start = Instant::now();
        let rolls = Rolls { interval: Some(30 * SECOND), idle: Some(20 * SECOND), count: Some(2), body_bytes: Some(9) };
        let usual = file(start);
        let calm = Pressure { late_roll_interval: 10 * SECOND, period_ended: false, pinned_below: 6 };
        for (file, pressure, seconds, reason) in [
            (usual, calm, 19, None),
            (usual, calm, 20, Some(RollReason::Idle)),
            (Facts { age_before: 25 * SECOND, ..usual }, calm, 5, Some(RollReason::Interval)),
            (Facts { late: true, ..usual }, calm, 9, None),
            (Facts { late: true, ..usual }, calm, 10, Some(RollReason::Late)),
            (usual, Pressure { period_ended: true, ..calm }, 0, Some(RollReason::PeriodEnded)),
            (Facts { safety: Safety::AtClose, ..usual }, calm, 0, Some(RollReason::PinsJournal)),
            (Facts { safety: Safety::AtClose, first_number: 6, ..usual }, calm, 0, None),
            (Facts { file_bytes: LARGEST_FILE, ..usual }, calm, 0, Some(RollReason::TooLarge)),
            (Facts { has_lost_spill: true, ..usual }, calm, 0, Some(RollReason::SpillLost)),
        ] {
            assert_eq!(rolls.due(&file, pressure, start + seconds * SECOND), reason, "{file:?}");
        }
        assert_eq!(
            [(1, 8), (2, 0), (1, 9)].map(|(events, body_bytes)| rolls.is_full(Fill { events, body_bytes })),
            [false, true, true]
        );
    }

    #[test]
    fn starved_files_are_synced_first_and_then_large_ones() {
        let start = Instant::now();
        let now = Instant::now() + 40 * SECOND;
        let waited = |seconds: u32, unsynced_bytes| Facts {
            dirty_since: Some(now - seconds * SECOND),
            unsynced_bytes,
            ..file(start)
        };
        let unable = [Facts { syncing: true, ..waited(5, 9) }, Facts { safety: Safety::AtClose, ..waited(5, 9) }];
        let files = [waited(0, 900), waited(2, 10), waited(1, 500), waited(35, 1)].into_iter().chain(unable);
        assert_eq!(due_syncs(files.enumerate(), now), [3, 2, 1]);
    }

    #[test]
    fn a_file_that_turns_out_to_be_erasure_coded_at_a_sync_still_rolls_for_space() {
        let now = Instant::now();
        let rolls = Rolls::default();
        let pressure = Pressure { late_roll_interval: SECOND, period_ended: false, pinned_below: 6 };
        let synced = Facts { first_unsynced: u64::MAX, ..file(now) };
        assert!(file(now).needs_sync_for_space(6) && !synced.needs_sync_for_space(6));
        assert_eq!(
            rolls.due(&Facts { safety: Safety::AtClose, ..synced }, pressure, now),
            Some(RollReason::PinsJournal)
        );
    }

    #[test]
    fn memory_comes_from_the_largest_files_at_rest() {
        let holding = |memory, writing| Facts { memory, writing, ..file(Instant::now()) };
        let files = [holding(40, false), holding(900, true), holding(60, false), holding(50, false)];
        assert_eq!(to_relieve(files.into_iter().enumerate(), 100), [2, 3]);
        let share = |units| MemoryShare { fixed: 12 * MIB, file_buffers: 24 * MIB, largest_unit: MIB / 4, units };
        assert_eq!(
            [2, 256, 10_240, 20_000].map(|units| (share(units).unit_bytes() / KIB, share(units).limit() / MIB)),
            [(256, 12), (96, 36), (5, 62), (5, 84)]
        );
    }
}
