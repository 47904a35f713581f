//! Moves the backlog of Flume's file channel into a journal.

use std::io::ErrorKind;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressStyle};
use tokio::runtime::Runtime;

use super::output::say;
use crate::base::env::Env;
use crate::base::event::{Batch, BatchBuilder, RejectStage, Rejection};
use crate::base::limits::{RETRY_BYTES, RETRY_EVENTS};
use crate::java::flume_log::{Backlog, Files, Put};
use crate::journal::import::{self, Import};
use crate::journal::{self, Channel, Full, Settings};

/// Flume's files get it once their events are in the journal.
pub const SUFFIX: &str = ".imported";

/// The import of one channel.
pub struct Job<'a> {
    pub env: &'a Env,
    pub runtime: &'a Runtime,
    pub settings: &'a Settings,
    pub files: Files,
}

#[derive(Default)]
struct Summary {
    events: u64,
    bytes: u64,
    notes: Vec<String>,
}

impl Job<'_> {
    fn say(&self, text: impl std::fmt::Display) -> std::io::Result<()> {
        say(format!("channel {}: {text}", self.settings.name))
    }

    /// Whether an earlier run has committed all of these logs, and was killed while it moved them aside.
    fn is_in_the_journal(&self) -> Result<bool> {
        let Some(origin) = import::committed(&*self.env.disk, &self.settings.dir)? else { return Ok(false) };
        let is_same = self.files.fingerprint()?.iter().all(|log| origin.contains(log));
        self.say(match is_same {
            true => "an earlier import has all events in the journal. Only Flume's files are left to move aside",
            false => "Flume has run since an earlier import was interrupted, so events of that one may be there twice",
        })?;
        Ok(is_same)
    }

    pub fn plan(&self) -> Result<()> {
        if self.is_in_the_journal()? {
            return Ok(());
        }
        let mut summary = self.read(|_| Ok(()))?;
        let dir = &self.settings.dir;
        let free = dir.ancestors().find_map(|dir| self.env.disk.free_bytes(dir).ok()).unwrap_or(u64::MAX);
        if summary.bytes > free.saturating_sub(self.settings.limits.min_free_bytes) {
            summary.notes.push(format!(
                "the disk has only {} free, and minimumRequiredSpace must stay. Free some space first",
                HumanBytes(free)
            ));
        }
        self.report(&summary, "would go into")
    }

    fn report(&self, Summary { events, bytes, notes }: &Summary, verb: &str) -> Result<()> {
        self.say(format!(
            "{} event(s), {}, {verb} {}",
            HumanCount(*events),
            HumanBytes(*bytes),
            self.settings.dir.display()
        ))?;
        if *events >= self.settings.limits.capacity {
            say("  that fills its capacity, so senders are refused until some are delivered")?;
        }
        Ok(notes.iter().try_for_each(|note| say(format!("  {note}")))?)
    }

    fn open_journal(&self) -> Result<Arc<Channel>> {
        journal::open(self.env, &Arc::new(crate::journal::replies::ReplyMarks::off()), self.settings).map_err(|error| {
            match error.kind() {
                ErrorKind::WouldBlock => anyhow!("a collector has its journal open. Stop it first"),
                _ => anyhow!("cannot open the journal in {}: {error}", self.settings.dir.display()),
            }
        })
    }

    pub fn apply(&self) -> Result<()> {
        let channel = self.open_journal()?;
        if !self.is_in_the_journal()? {
            let import = Import::begin(channel.clone(), &self.files.fingerprint()?)?;
            let summary = self.read(|batch| self.append(&channel, batch));
            let summary = summary.context("nothing is imported, and the next run or start gives the space back")?;
            import.commit()?;
            self.report(&summary, "are now in")?;
        }
        self.files.move_aside(SUFFIX).context(
            "the events are in the journal, but Flume's files are not all moved aside. Fix that, and run this again",
        )?;
        import::end(&*self.env.disk, &self.settings.dir)?;
        self.runtime.block_on(channel.close());
        Ok(())
    }

    /// The capacity is no obstacle, as these events were acknowledged long ago.
    fn append(&self, channel: &Arc<Channel>, batch: Batch) -> Result<()> {
        if let Some(full @ (Full::Disk(_) | Full::Journal(_))) = channel.full() {
            bail!(full);
        }
        self.runtime.block_on(channel.append(batch, self.env.now_ms(), Default::default()))?.publish();
        Ok(())
    }

    fn read(&self, mut visit: impl FnMut(Batch) -> Result<()>) -> Result<Summary> {
        let bar = ProgressBar::no_length()
            .with_style(ProgressStyle::with_template("{spinner} {prefix}: {percent}% of the replay, {msg}")?);
        let progress = |read, all| bar.update(|state| _ = (state.set_len(all), state.set_pos(read)));
        bar.set_prefix(format!("channel {}", crate::base::log::printable(&self.settings.name)));
        bar.set_message("looking for what is delivered");
        let backlog = Backlog::find(&self.files, &progress)?;
        let mut summary = Summary::default();
        let mut batch = BatchBuilder::default();
        progress(0, 1);
        let mut flush = |batch: BatchBuilder| {
            let before = summary.bytes;
            summary.events += u64::from(batch.count);
            summary.bytes = before + batch.bytes.len() as u64;
            let so_far = format!("{} events, {}", HumanCount(summary.events), HumanBytes(summary.bytes));
            // Without a terminal there is a line for each GiB.
            if bar.is_hidden() && summary.bytes >> 30 > before >> 30 {
                self.say(format!("{so_far} so far"))?;
            }
            bar.set_message(so_far);
            if batch.count == 0 { Ok(()) } else { visit(batch.finish()) }
        };
        let notes = backlog.each_put(&progress, |Put { headers, body, fits_checksum }| {
            if !fits_checksum {
                let reason = "its body fails the checksum that Flume's file channel gave it";
                batch.reject_next(Rejection::at(RejectStage::Sink, reason));
            }
            batch.push(&headers, &body);
            let is_full = batch.bytes.len() >= RETRY_BYTES || batch.count >= RETRY_EVENTS;
            if is_full { flush(std::mem::take(&mut batch)) } else { Ok(()) }
        })?;
        flush(batch)?;
        bar.finish_and_clear();
        Ok(Summary { notes: notes.iter().map(ToString::to_string).collect(), ..summary })
    }
}
