//! Writes past periods again from Kafka, beside the running collectors.
//!
//! `scope` decides what is replayed, `topics` reads it, and `staging` writes it out of sight with a pipeline of its own.
//! `swap` then puts those files in the place of the old ones.
//!
//! The old files must hold exactly the records that have been read again, while late records may still come. So the replay
//! reads up to the group's commits, waits until the collectors have finished their files of those records, and lists the
//! old files. Then it reads up to the commits once more. If that brings no event of the periods, the list is exact.

mod collectors;
mod scope;
mod staging;
mod swap;
mod topics;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use tokio::runtime::Runtime;
use tokio_util::sync::CancellationToken;

use super::config::{Agent, Context};
use crate::base::env::Env;
use crate::base::limits::{REPLAY_WAIT, Sizes};
use crate::java::time;
use crate::sink::Services;
use crate::tools::merge::WHAT_QUERIES_SEE;
use crate::tools::output::say;
use crate::tools::signals::stop_at_signal;
use collectors::Notice;
pub use scope::Options;
use scope::Scope;
use staging::Staging;
use swap::{Listed, Swap};
use topics::Topics;

/// The least time between the two looks at the commits. The rejects that the replay takes over end in its middle, which
/// leaves room for clocks that differ, and for a commit that takes its time.
const GAP: Duration = Duration::from_secs(4);

struct Replay<'a> {
    runtime: &'static Runtime,
    env: Env,
    scope: &'a Scope<'a>,
    applies: bool,
    accepts_loss: bool,
    stop: CancellationToken,
}

/// What the old files were, at a moment at which they held exactly the records that have been read again.
struct Snapshot {
    listed: Vec<Listed>,
    received_before: i64,
}

pub fn replay(runtime: &'static Runtime, agent: &Agent, context: &Context, options: &Options) -> Result<()> {
    let env = Env::real(Sizes::for_descriptors(crate::base::process::raise_descriptor_limit()));
    let services = Services::real(context.hadoop.clone());
    let scope = Scope::of(agent, &*services.stores, options, env.now_ms())?;
    let Range { start, end } = scope.times;
    for path in &scope.paths {
        runtime.block_on(collectors::ensure_they_allow(path, &scope.times))?;
        say(format!("Replaying {} from {} to {}.", path.sink.path(), time::show(start), time::show(end)))?;
    }
    let begin = |source| runtime.block_on(Topics::begin(source, start - options.margin_ms, options.accepts_loss));
    let mut topics = scope.sources.iter().copied().map(begin).collect::<Result<Vec<_>>>()?;
    let stop = runtime.block_on(async { stop_at_signal() })?;
    let replay =
        Replay { runtime, env, scope: &scope, applies: options.applies, accepts_loss: options.accepts_loss, stop };
    let home = context.state_dir.as_deref().context("there is no home directory. Name a directory with --state-dir")?;
    let mut staging = runtime.block_on(Staging::start(&replay.env, services, &scope, home, options.applies))?;
    let mut notice = Notice::default();
    let result = replay.run(&mut topics, &mut staging, &mut notice);
    let withdrawn = runtime.block_on(notice.end());
    let removed = runtime.block_on(staging.remove(&scope));
    result.and(withdrawn).and(removed)?;
    for path in scope.paths.iter().filter(|_| options.applies) {
        runtime.block_on(collectors::wait_until_released(path, &scope.times))?;
    }
    Ok(())
}

impl Replay<'_> {
    fn run(&self, topics: &mut [Topics], staging: &mut Staging, notice: &mut Notice) -> Result<()> {
        // This first reading may take hours, and so comes before any retry is held up.
        self.read(topics, staging)?;
        if self.applies {
            self.runtime.block_on(notice.give(self.scope))?;
        }
        let snapshot = self.snapshot(topics, staging)?;
        self.until_stopped(staging.finish())?;
        let mut swaps = Vec::new();
        for (path, listed) in self.scope.paths.iter().zip(snapshot.listed) {
            swaps.push(self.runtime.block_on(Swap::plan(&self.env, path, listed, staging, &self.scope.times))?);
        }
        self.until_stopped(staging.ensure_it_is_whole(self.scope))?;
        swaps.iter().try_for_each(Swap::print_plan)?;
        for swap in &swaps {
            swap.ensure_no_other_sink_writes(self.scope)?;
            if let Some(loss) = swap.loss(self.scope).filter(|_| !self.accepts_loss) {
                bail!("{loss}. Nothing has been changed. If that is meant, add --accept-loss");
            }
        }
        say(WHAT_QUERIES_SEE)?;
        if !self.applies {
            say("Nothing has been changed. Add --apply to replace these directories.")?;
            return Ok(());
        }
        if let Some(file) = staging.keep_rejects(self.scope, snapshot.received_before)? {
            let file = file.display();
            say(format!(
                "The events that are rejected now, or match no channel, are in {file}. `millpond rejects --retry FILE` stores those that belong to this replay."
            ))?;
        }
        notice.must_stay();
        for swap in &swaps {
            let done = self.runtime.block_on(swap.apply(&self.stop));
            done.context("the replay has not ended. Run it again, and it replaces all of its directories")?;
        }
        self.runtime.block_on(notice.succeed(self.scope, snapshot.received_before))?;
        Ok(say("The replay is done, and the collectors retire the old rejects of these periods.")?)
    }

    /// For the steps before the first directory is replaced, which may end at any point.
    fn until_stopped<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let result = self.runtime.block_on(self.stop.run_until_cancelled(step));
        result.context("the replay has been stopped, and has changed nothing")?
    }

    /// Reads up to the group's commits. Returns when they were read.
    fn read(&self, topics: &mut [Topics], staging: &Staging) -> Result<i64> {
        for one in topics.iter_mut() {
            self.until_stopped(one.look_at_commits())?;
        }
        let commits_ms = self.env.now_ms();
        for one in topics {
            let intake = Arc::clone(staging.intake_of(one.source));
            one.read(|parts| self.until_stopped(staging.put(&intake, parts)))?;
        }
        Ok(commits_ms)
    }

    fn snapshot(&self, topics: &mut [Topics], staging: &Staging) -> Result<Snapshot> {
        let deadline = Instant::now() + REPLAY_WAIT;
        let mut commits_ms = self.read(topics, staging)?;
        loop {
            let mut listed = Vec::new();
            for path in &self.scope.paths {
                // A plan changes nothing, and so need not be exact to the last late record.
                if self.applies {
                    self.until_stopped(collectors::wait_until_settled(path, &self.scope.times, deadline))?;
                }
                let written = self.until_stopped(staging.directories_of(path))?;
                listed.push(self.runtime.block_on(Listed::now(
                    &self.env,
                    path,
                    &self.scope.times,
                    written,
                    self.applies,
                ))?);
            }
            if !self.applies {
                return Ok(Snapshot { listed, received_before: commits_ms });
            }
            std::thread::sleep(
                GAP.saturating_sub(Duration::from_millis((self.env.now_ms() - commits_ms).max(0) as u64)),
            );
            let received_before = commits_ms.midpoint(self.env.now_ms());
            let events = staging.events();
            commits_ms = self.read(topics, staging)?;
            if staging.events() == events {
                return Ok(Snapshot { listed, received_before });
            }
            ensure!(
                Instant::now() < deadline,
                "late records of these periods keep coming. Try again once they have ended"
            );
        }
    }
}
