//! The jobs that wait for a store: one creates a file, and each later one writes units to it.
//!
//! A file has one such job at a time, and lends its [`FileInProgress`] to it. After an error the job drops that and all
//! its units, so their events wait for another file.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::buffer::{QueuedUnit, encoded};
use super::row_groups::RowGroups;
use super::spilling::{FileKey, Spilled};
use crate::base::budget::Charge;
use crate::base::limits::{FILE_STALLED, UNSYNCED_SPILL};
use crate::commit::{FileInProgress, Summary};
use crate::journal::{FileId, Spill, SpillLost, Unit};
use crate::sink::pool::Context;
use crate::store::{self, Safety};

/// What the jobs of a sink's files tell the sink.
pub enum FileReport {
    /// A long job is making progress, so its file has not stalled.
    Moving(FileKey),
    /// A job has ended, and gives the file back.
    Idle {
        key: FileKey,
        file: Box<FileInProgress>,
        row_groups: Option<Box<RowGroups>>,
        has_stored: bool,
    },
    /// The file has been committed, or has failed.
    Ended {
        key: FileKey,
        failure: Option<Failure>,
        has_stored: bool,
    },
    Spilled(Vec<Spilled>),
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Spill(#[from] SpillLost),
}

pub struct Job {
    pub file: Box<FileInProgress>,
    /// The spill has the older units.
    pub spill: Option<Spill>,
    pub units: VecDeque<QueuedUnit>,
    /// Set if the units are rows of Parquet.
    pub row_groups: Option<Box<RowGroups>>,
    /// True if the job has only a few units of a streamed file, for which the sink's own budget is enough.
    pub is_streaming: bool,
    pub last_step: LastStep,
}

/// What a job does after it has written its units. For a sync or a commit, it has all units that the file has left.
pub enum LastStep {
    Nothing,
    Sync(Summary),
    Commit(Summary),
}

/// The way from a job back to its sink.
pub struct Writer {
    context: Arc<Context>,
    reports: mpsc::UnboundedSender<FileReport>,
    key: FileKey,
    last_report: Instant,
    has_stored: bool,
}

impl Writer {
    pub fn new(context: &Arc<Context>, reports: &mpsc::UnboundedSender<FileReport>, key: FileKey) -> Self {
        Self { context: context.clone(), reports: reports.clone(), key, last_report: Instant::now(), has_stored: false }
    }

    /// Creates the file of an entry in the ledger, or reopens it.
    pub async fn begin(self, id: FileId, safety: Safety) {
        let _permit = self.context.creates.acquire().await;
        // Boxed, as thousands of these tasks may be waiting for their permit.
        match Box::pin(FileInProgress::begin(&self.context.recovery.committer, id, safety)).await {
            Ok(file) => {
                self.context.handle.stats.files_opened.add(1);
                self.report(FileReport::Idle {
                    key: self.key,
                    file: Box::new(file),
                    row_groups: None,
                    has_stored: false,
                });
            }
            Err(error) => self.report_end(Some(error.into())),
        }
    }

    pub async fn run(mut self, mut job: Job) {
        let memory = match job.is_streaming {
            true => None,
            false => Some(self.context.memory_for_writing(self.memory_needed(&job)).await),
        };
        let is_commit = matches!(job.last_step, LastStep::Commit(_));
        match Box::pin(self.perform(&mut job, memory)).await {
            Ok(()) if is_commit => self.report_end(None),
            Ok(()) => self.report(FileReport::Idle {
                key: self.key,
                file: job.file,
                row_groups: job.row_groups,
                has_stored: self.has_stored,
            }),
            // The job is dropped after this report. So the sink knows of the error before the events are waiting again,
            // and does not repeat the mistake with them.
            Err(failure) => self.report_end(Some(failure)),
        }
    }

    async fn perform(&mut self, job: &mut Job, memory: Option<Charge>) -> Result<(), Failure> {
        match job.row_groups {
            Some(_) => self.write_row_groups(job).await?,
            None => self.write_units(job).await?,
        }
        match std::mem::replace(&mut job.last_step, LastStep::Nothing) {
            LastStep::Nothing => {}
            LastStep::Sync(summary) => {
                job.file.describe(summary);
                self.count_stored(job.file.checkpoint().await?);
                self.context.handle.stats.syncs.add(1);
            }
            LastStep::Commit(summary) => {
                if let Some(row_groups) = &mut job.row_groups {
                    let footer = row_groups.finish()?;
                    self.write(job, footer).await?;
                }
                job.file.describe(summary);
                self.commit(&mut job.file, memory).await?;
            }
        }
        Ok(())
    }

    async fn write_units(&mut self, job: &mut Job) -> Result<(), Failure> {
        while let Some(unit) = job.next_unit().await? {
            self.write(job, unit).await?;
        }
        Ok(())
    }

    async fn write(&mut self, job: &mut Job, unit: Unit) -> store::Result<()> {
        self.context.handle.stats.bytes.add(unit.len() as u64);
        match job.is_streaming {
            true => job.file.write(unit).await?,
            false => job.file.write_paced(unit).await?,
        }
        if self.last_report.elapsed() >= FILE_STALLED / 4 {
            self.last_report = Instant::now();
            self.report(FileReport::Moving(self.key));
        }
        Ok(())
    }

    /// Row groups are encoded side by side, and written in order.
    async fn write_row_groups(&mut self, job: &mut Job) -> Result<(), Failure> {
        let context = self.context.clone();
        let group_bytes = row_group_bytes(job.bytes(), context.channel.env.sizes.row_group);
        let mut encoding = VecDeque::new();
        loop {
            while encoding.len() < self.row_groups_at_once() {
                let units = job.next_units(group_bytes).await?;
                if units.is_empty() {
                    break;
                }
                let group = job.parquet().gather(units)?;
                encoding.push_back(context.compute(move || group.encode()));
            }
            let Some(oldest) = encoding.pop_front() else { return Ok(()) };
            let group = encoded(oldest).await?;
            let bytes = job.parquet().append(group)?;
            self.write(job, Unit::new(vec![bytes], context.channel.empty_claim())).await?;
        }
    }

    async fn commit(&mut self, file: &mut FileInProgress, mut memory: Option<Charge>) -> store::Result<()> {
        let is_out_of_memory = if file.is_partly_safe() {
            self.count_stored(file.checkpoint().await?);
            true
        } else {
            memory.is_some() && file.flush().await?
        };
        // A file that waits here has a connection open. It keeps its memory, which limits how many can wait.
        let context = self.context.clone();
        let _permit = context.pool.closes.acquire().await;
        if is_out_of_memory {
            // The close mostly waits for the NameNode, and the next file can use the memory meanwhile.
            drop(memory.take());
        }
        self.count_stored(file.commit().await?);
        context.handle.stats.files_closed.add(1);
        Ok(())
    }

    /// A file gets at most half of its sink's memory for writing, so that one that stalls leaves room for the others.
    fn row_groups_at_once(&self) -> usize {
        let sizes = self.context.channel.env.sizes;
        (sizes.writing / 4 / sizes.row_group).clamp(1, self.context.pool.cores)
    }

    fn memory_needed(&self, job: &Job) -> usize {
        let sizes = self.context.channel.env.sizes;
        let total = job.bytes();
        // What is written at once is in memory twice: as it was read, and as it is sent.
        let Some(row_groups) = &job.row_groups else {
            return 2 * total.min(sizes.part.max(UNSYNCED_SPILL));
        };
        let footer = row_groups.assembler.footer_bytes(total.div_ceil(sizes.row_group)).min(sizes.writing / 4);
        2 * total.min(self.row_groups_at_once() * sizes.row_group) + footer
    }

    fn count_stored(&mut self, events: u64) {
        self.context.handle.stats.stored.add(events);
        self.has_stored |= events > 0;
    }

    fn report_end(&self, failure: Option<Failure>) {
        self.report(FileReport::Ended { key: self.key, failure, has_stored: self.has_stored });
    }

    fn report(&self, report: FileReport) {
        // The sink ends only after all its files, or with the channel.
        let _ = self.reports.send(report);
    }
}

/// Cuts so many bytes of rows into equal row groups of about the `usual` size. A small remainder would compress badly.
fn row_group_bytes(total: usize, usual: usize) -> usize {
    let groups = total.div_ceil(usual + usual / 16).max(1);
    total.div_ceil(groups).max(1)
}

impl Job {
    fn bytes(&self) -> usize {
        let spilled = self.spill.as_ref().map_or(0, |spill| spill.len() as usize);
        spilled + self.units.iter().map(QueuedUnit::len).sum::<usize>()
    }

    fn parquet(&mut self) -> &mut RowGroups {
        self.row_groups.as_mut().expect("only a job for Parquet asks")
    }

    /// The next units, until they have so many bytes or there are no more.
    async fn next_units(&mut self, wanted_bytes: usize) -> Result<Vec<Unit>, Failure> {
        let mut units = Vec::new();
        let mut bytes = 0;
        while bytes < wanted_bytes
            && let Some(unit) = self.next_unit().await?
        {
            bytes += unit.len();
            units.push(unit);
        }
        Ok(units)
    }

    async fn next_unit(&mut self) -> Result<Option<Unit>, Failure> {
        if let Some(spill) = &mut self.spill
            && let Some(unit) = spill.next().await?
        {
            return Ok(Some(unit));
        }
        match self.units.pop_front() {
            Some(unit) => Ok(Some(unit.ready().await?)),
            None => Ok(None),
        }
    }
}
