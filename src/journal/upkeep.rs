//! A channel's background work: saving the ledger, and giving back the space of delivered events.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use roaring::RoaringTreemap;
use tokio::time::Instant;

use super::segment::{Cursor, Found, Segment};
use super::{Channel, Full, REJECT_FILE};

const BUSY: Duration = Duration::from_millis(200);
const IDLE: Duration = Duration::from_secs(1);
const MAX_SPARES: usize = 16;
/// A segment is worth rewriting only if its last events stay for long.
const STALE: Duration = Duration::from_secs(30);

impl Channel {
    pub(super) async fn keep_up(self: Arc<Self>) {
        let mut busy = (self.end(), Instant::now());
        // The journal's end, two and one periods of `STALE` ago.
        let mut marks = (0, self.end(), Instant::now());
        loop {
            let (end, short, refusing) = {
                let state = self.state.lock();
                (
                    state.ledger.next,
                    state.short_of_disk(),
                    matches!(state.full(), Some(Full::Disk(_) | Full::Journal(_))),
                )
            };
            if end != busy.0 {
                busy = (end, Instant::now());
            }
            if marks.2.elapsed() >= STALE {
                marks = (marks.1, end, Instant::now());
            }
            let idle = busy.1.elapsed() >= Duration::from_secs(10);
            if refusing || idle {
                self.seal();
                self.close_sealed().await;
            }
            self.save().await;
            let channel = self.clone();
            self.env.offload(move || channel.free_segments(!short && !idle)).await;
            self.room.notify_waiters();
            self.compact_one(if short { end } else { marks.0 }).await;
            tokio::time::sleep(if idle { IDLE } else { BUSY }).await;
        }
    }

    /// Deletes delivered segments, or keeps them for reuse, and takes stock of the disk.
    pub(super) fn free_segments(&self, keep_spares: bool) {
        let disk = &*self.env.disk;
        let (done, room) = {
            let mut state = self.state.lock();
            let done: Vec<_> =
                state.segments.extract_if(.., |_, segment| segment.done).map(|(_, segment)| segment).collect();
            state.segment_bytes -= done.iter().map(|segment| segment.bytes).sum::<u64>();
            (done, state.limits.max_bytes.map_or(u64::MAX, |max| max.saturating_sub(state.bytes()) / 2))
        };
        let allowed = if keep_spares { MAX_SPARES.min((room / self.env.sizes.segment as u64) as usize) } else { 0 };
        let mut unwanted = Vec::new();
        for segment in done.iter().filter(|segment| !segment.damaged) {
            let path = segment.path(&self.dir);
            let spare = path.with_extension("spare");
            if self.tail.lock().spares.len() < allowed && disk.rename(&path, &spare).is_ok() {
                self.tail.lock().spares.push(spare);
            } else {
                unwanted.push(path);
            }
        }
        unwanted.extend(std::iter::from_fn(|| {
            Some(self.tail.lock()).filter(|tail| tail.spares.len() > allowed)?.spares.pop()
        }));
        for path in unwanted {
            if let Err(error) = disk.remove(&path) {
                tracing::warn!(channel = self.name, file = %path.display(), "cannot delete a delivered segment: {error}");
            }
        }
        // The operator may have moved the reject file away.
        let reject_bytes = disk.open(&self.dir.join(REJECT_FILE)).and_then(|file| file.size()).unwrap_or(0);
        let free_bytes = disk.free_bytes(&self.dir);
        let mut state = self.state.lock();
        state.reject_bytes = reject_bytes;
        state.free_bytes = free_bytes.unwrap_or(state.free_bytes);
    }

    /// Rewrites one segment below `before` that is mostly delivered, so that a few parked events pin little space.
    async fn compact_one(self: &Arc<Self>, before: u64) {
        let (segment, keep) = {
            let state = self.state.lock();
            let limit = before.min(state.waiting.min().unwrap_or(u64::MAX));
            let mut old = state.sealed().take_while(|segment| state.segment_end(segment.first) <= limit);
            let worth = |segment: &&Segment| {
                !segment.damaged
                    && state.free_bytes > segment.bytes
                    && (1..=segment.events / 4).contains(&state.undelivered_in(segment))
            };
            let Some(segment) = old.find(worth).copied() else { return };
            let mut keep = RoaringTreemap::new();
            keep.insert_range(segment.first..state.segment_end(segment.first));
            (segment, keep & &state.ledger.undelivered)
        };
        // What is left out must count as delivered on disk too.
        self.save().await;
        let channel = self.clone();
        self.env
            .offload(move || {
                let draft = channel.dir.join("rewrite.draft");
                if let Err(error) = channel.rewrite(&segment, &keep, &draft) {
                    tracing::debug!(channel = channel.name, "a segment stays as it is: {error}");
                    let _ = channel.env.disk.remove(&draft);
                }
                channel.state.lock().segments.entry(segment.first).and_modify(|segment| segment.events = keep.len());
            })
            .await;
    }

    fn rewrite(&self, segment: &Segment, keep: &RoaringTreemap, draft: &std::path::Path) -> io::Result<()> {
        let disk = &*self.env.disk;
        let (mut cursor, out) = (Cursor::open(disk, &self.dir, segment)?, disk.create(draft)?);
        let (mut left, mut len) = (keep.clone(), 0);
        while let Some(number) = left.min() {
            let Found::Record(record) = cursor.seek(number, segment.limit())? else {
                return Err(io::Error::other("it is damaged"));
            };
            let record = record.only(keep);
            let header = record.header();
            out.write(len, &[&header.encode(segment.first), &record.offsets, &record.batch.bytes])?;
            len += header.stored_len();
            left.remove_range(record.numbers);
        }
        out.truncate(len)?;
        out.sync()?;
        let mut state = self.state.lock();
        let Some(current) = state.segments.get_mut(&segment.first).filter(|current| !current.damaged) else {
            return Err(io::Error::other("it is damaged"));
        };
        disk.rename(draft, &segment.path(&self.dir))?;
        let freed = current.bytes.saturating_sub(len);
        (current.bytes, current.growing) = (current.bytes - freed, false);
        state.segment_bytes -= freed;
        Ok(())
    }
}
