//! A new file that may be the copy of a log which is about to be truncated, and how long it waits for that. No I/O.

use std::time::Duration;

use tokio::time::Instant;

use super::names;

/// A copy shows before its log is truncated, and is synced in between. A large one takes longer for that.
const SMALL_COPY_SYNCS: Duration = Duration::from_secs(5);
const COPY_SYNCS_BYTES_A_SECOND: u64 = 20 << 20;
/// A file with lines and with the name of a rotation is so likely a copy that it waits this much longer, as for a slow disk.
const LIKELY_COPY_WAITS: Duration = Duration::from_secs(55);
/// A file that keeps growing in step with a log is no copy after this long.
const LONGEST_COPY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct Suspect {
    first_seen: Instant,
    /// The file's own time of change, when it was first seen.
    pub first_modified_ms: i64,
    pub len: u64,
    /// When `len` last changed.
    changed: Instant,
    /// The file had no lines at this time. It may yet turn out to be a log.
    pub caught_up: Option<Instant>,
}

/// How long after the end of a copy of this length its log may still be truncated.
pub fn time_to_truncation(len: u64) -> Duration {
    SMALL_COPY_SYNCS + time_to_write(len)
}

fn time_to_write(len: u64) -> Duration {
    Duration::from_secs(len / COPY_SYNCS_BYTES_A_SECOND)
}

impl Suspect {
    pub fn new(first_modified_ms: i64, caught_up: Option<Instant>) -> Self {
        let now = Instant::now();
        Self { first_seen: now, first_modified_ms, len: 0, changed: now, caught_up }
    }

    pub fn note_len(&mut self, len: u64) {
        if self.len != len {
            self.len = len;
            self.changed = Instant::now();
        }
    }

    /// Whether the log would have been truncated by now if the file were its copy.
    pub fn has_waited_enough(&self, name: &str) -> bool {
        let is_likely_copy = self.len > 0 && names::is_of_a_rotation(name);
        let extra = if is_likely_copy { LIKELY_COPY_WAITS } else { Duration::ZERO };
        let has_rested = self.changed.elapsed() >= time_to_truncation(self.len) + extra;
        has_rested || self.first_seen.elapsed() >= LONGEST_COPY + 4 * time_to_write(self.len)
    }
}
