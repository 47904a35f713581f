//! The task of a `spooldir` source: it lists the directory, takes one file after the other, and sets bad ones aside.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::deserializer::{BadFile, Piece};
use super::directory::{self, Candidate};
use super::settings::{Order, Settings};
use super::tracker::{self, Tracked};
use crate::base::env::Env;
use crate::base::event::Batch;
use crate::base::limits::{LATELY, REFUSAL_PAUSE};
use crate::intake::batcher::Arrival;
use crate::source::intake::Intake;
use crate::source::interface::{Problem, ProblemKind, Reading, Source};
use crate::source::tail::files::{FileId, OpenFile, Stat};

/// What the keys of the bookmarks begin with. The inode follows, as a file may be renamed while it is being taken.
const FILE: &str = "spool ";
/// A file that has changed within this time may still be being written.
const SETTLES: Duration = Duration::from_secs(1);
const TRACKER_INTERVAL: Duration = Duration::from_secs(1);
/// So many completed files are watched for this long, to tell if somebody was still writing to them.
const WATCHED_FILES: usize = 64;
const WATCHED_FOR: Duration = Duration::from_secs(120);

/// The bookmark of a file that has been begun.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Progress {
    id: FileId,
    len: u64,
    modified_ms: i64,
    offset: u64,
}

#[derive(Debug, thiserror::Error)]
enum SetAside {
    #[error("{0}. Nothing more is taken from it until then")]
    Bad(#[from] BadFile),
    #[error(
        "has changed after its first {0} bytes were taken. Copy the rest into a new file, and delete this one. Move files into the directory only when they are finished"
    )]
    Changed(u64),
    #[error("is taken, and cannot be marked as completed: {0}. Let this user write its directory")]
    NotCompleted(std::io::Error),
}

pub struct SpoolSource {
    shared: Arc<Shared>,
    tasks: TaskTracker,
}

struct Shared {
    env: Env,
    settings: Settings,
    intake: Arc<Intake>,
    stop: CancellationToken,
    shown: Mutex<Shown>,
}

#[derive(Default)]
struct Shown {
    reading: Reading,
    caught_up: Option<Instant>,
}

struct Task {
    shared: Arc<Shared>,
    /// Where Flume has stopped, if that was inside a file.
    inherited: Option<Tracked>,
    set_aside: BTreeMap<PathBuf, Aside>,
    listing_problems: Vec<Problem>,
    watched: VecDeque<Completed>,
    /// The completed files that have grown lately.
    grown: BTreeMap<PathBuf, Instant>,
}

struct Aside {
    why: SetAside,
    stat: Stat,
}

struct Completed {
    candidate: Candidate,
    file: File,
    at: Instant,
}

impl SpoolSource {
    pub fn new(env: &Env, settings: Settings, intake: Arc<Intake>) -> Self {
        let shared =
            Shared { env: env.clone(), settings, intake, stop: CancellationToken::new(), shown: Mutex::default() };
        Self { shared: Arc::new(shared), tasks: TaskTracker::new() }
    }
}

impl Shared {
    async fn offload<T: Send + 'static>(self: &Arc<Self>, work: impl FnOnce(&Settings) -> T + Send + 'static) -> T {
        let own = self.clone();
        self.env.offload(move || work(&own.settings)).await
    }

    /// Returns false if the source is to stop first.
    async fn put(&self, batch: Batch, progress: Progress) -> bool {
        let intake = &self.intake;
        loop {
            let bookmark = intake.bookmarks.draft(&key_of(progress.id), &progress);
            intake.stats.batches.add(1);
            match intake.put_with_bookmarks(batch.clone(), Arrival::sent(Instant::now()), vec![bookmark]).await {
                Ok(()) => break,
                Err(refusal) => tracing::warn!(source = intake.name, "lines wait in their files: {refusal}"),
            }
            if self.stop.run_until_cancelled(sleep(REFUSAL_PAUSE)).await.is_none() {
                return false;
            }
        }
        intake.stats.batches_accepted.add(1);
        true
    }
}

fn key_of(id: FileId) -> String {
    format!("{FILE}{}", id.inode)
}

/// Reads the piece at `offset`. With `checks_rest`, it fails for a flaw anywhere behind that piece too. `None` if the
/// file is no longer as it was listed.
fn read_piece(
    settings: &Settings,
    file: &mut File,
    listed: &Candidate,
    offset: u64,
    checks_rest: bool,
) -> Result<Option<Piece>, BadFile> {
    let len = listed.stat.len;
    let mut read = || {
        let piece = settings.deserializer.read(file, offset, len, &settings.headers_for(&listed.path))?;
        let mut checked = if checks_rest { piece.end } else { len };
        while checked < len {
            checked = settings.deserializer.read(file, checked, len, &[])?.end.max(checked + 1);
        }
        Ok(piece)
    };
    let piece = read();
    if checks_rest {
        // A file that lost its end to a power loss would count as changed.
        file.sync()?;
    }
    if file.stat()? == listed.stat { piece.map(Some) } else { Ok(None) }
}

impl Task {
    async fn run(mut self) {
        let shared = self.shared.clone();
        self.inherited = shared.offload(tracker::read).await.unwrap_or_else(|error| {
            tracing::warn!(
                source = shared.intake.name,
                "Flume's tracker is damaged, so a file that Flume had begun is taken from its start: {error}"
            );
            None
        });
        while !shared.stop.is_cancelled() {
            let began = Instant::now();
            let mut queue = self.list().await;
            let listing_time = began.elapsed();
            let mut has_taken_any = false;
            let looks_again =
                || shared.settings.order == Order::Youngest && began.elapsed() > SETTLES + listing_time * 10;
            self.show(&queue);
            let mut shown = Instant::now();
            while let Some(candidate) = queue.pop_if(|_| !shared.stop.is_cancelled() && !looks_again()) {
                has_taken_any |= self.try_file(candidate).await;
                if shown.elapsed() > SETTLES {
                    self.show(&queue);
                    shown = Instant::now();
                }
            }
            self.show(&queue);
            if queue.is_empty() && !shared.stop.is_cancelled() {
                shared.shown.lock().caught_up = began.checked_sub(SETTLES);
            }
            if !has_taken_any {
                let pause = shared.settings.poll_delay.max((listing_time * 200).min(Duration::from_secs(10)));
                shared.stop.run_until_cancelled(sleep(pause)).await;
            }
        }
    }

    /// Returns the files to take, the next one last.
    async fn list(&mut self) -> Vec<Candidate> {
        let shared = self.shared.clone();
        let bookmarks = &shared.intake.bookmarks;
        let directory::Listing { mut candidates, problems } = shared.offload(directory::list).await;
        let paths: HashSet<_> = candidates.iter().map(|candidate| &candidate.path).collect();
        self.set_aside.retain(|path, _| paths.contains(path));
        let begun: BTreeMap<String, Progress> = bookmarks.all(FILE);
        let is_begun = |candidate: &Candidate| begun.contains_key(&candidate.stat.id.inode.to_string());
        // A directory without files may be on a disk that is not mounted.
        if problems.is_empty() && !candidates.is_empty() {
            let inodes: HashSet<_> = candidates.iter().map(|candidate| candidate.stat.id.inode).collect();
            for gone in begun.values().filter(|progress| !inodes.contains(&progress.id.inode)) {
                bookmarks.remove(&key_of(gone.id));
            }
        }
        self.listing_problems = problems;
        self.look_at_completed().await;

        let now_ms = shared.env.now_ms();
        candidates.retain(|Candidate { path, stat }| {
            let is_known_as_bad = |aside: &Aside| {
                aside.stat == *stat && !matches!(aside.why, SetAside::NotCompleted(_) | SetAside::Bad(BadFile::Io(_)))
            };
            now_ms.abs_diff(stat.modified_ms) >= SETTLES.as_millis() as u64
                && !self.set_aside.get(path).is_some_and(is_known_as_bad)
        });
        // A file that has been begun is finished first, as Flume's tracker can name only one.
        let is_inherited = |candidate: &Candidate| self.inherited_offset(candidate).is_some();
        candidates.sort_by_cached_key(|candidate| is_begun(candidate) || is_inherited(candidate));
        candidates
    }

    async fn look_at_completed(&mut self) {
        self.grown.retain(|_, at| at.elapsed() < LATELY);
        if self.watched.is_empty() {
            return;
        }
        let mut watched = std::mem::take(&mut self.watched);
        let look = move |_: &Settings| {
            let mut grown = Vec::new();
            watched.retain(|Completed { candidate, file, at }| {
                let has_grown = file.stat().is_ok_and(|stat| stat.len > candidate.stat.len);
                grown.extend(has_grown.then(|| candidate.clone()));
                !has_grown && at.elapsed() < WATCHED_FOR
            });
            (watched, grown)
        };
        let grown;
        (self.watched, grown) = self.shared.offload(look).await;
        for Candidate { path, stat } in grown {
            let taken = stat.len;
            tracing::error!(
                source = self.shared.intake.name,
                "{} has grown after it was completed with {taken} bytes",
                path.display()
            );
            self.grown.insert(path, Instant::now());
        }
    }

    fn inherited_offset(&self, Candidate { path, stat }: &Candidate) -> Option<u64> {
        let tracked = self.inherited.as_ref()?;
        // Flume names the file as its configuration does, which may be relative.
        let is_that_file = path.ends_with(tracked.file.strip_prefix(".").unwrap_or(&tracked.file))
            && stat.appeared_ms() <= tracked.modified_ms
            && tracked.offset <= stat.len;
        is_that_file.then_some(tracked.offset)
    }

    /// Returns whether the file has been completed.
    async fn try_file(&mut self, candidate: Candidate) -> bool {
        let Candidate { path, stat } = candidate.clone();
        let before = self.set_aside.remove(&path).map(|aside| aside.why.to_string());
        self.take_file(candidate).await.unwrap_or_else(|why| {
            if before != Some(why.to_string()) {
                tracing::error!(source = self.shared.intake.name, "a file is set aside: {} {why}", path.display());
            }
            self.set_aside.insert(path, Aside { why, stat });
            false
        })
    }

    async fn take_file(&mut self, candidate: Candidate) -> Result<bool, SetAside> {
        let shared = self.shared.clone();
        let Stat { id, len, modified_ms, .. } = candidate.stat;
        let stored =
            shared.intake.bookmarks.get::<Progress>(&key_of(id)).filter(|progress| progress.id.is_same_as(id, true));
        if let Some(changed) = stored.filter(|progress| (progress.len, progress.modified_ms) != (len, modified_ms)) {
            return Err(SetAside::Changed(changed.offset));
        }
        let path = candidate.path.clone();
        let mut file = match shared.offload(move |_| File::open(path)).await {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(false),
            file => file.map_err(BadFile::Io)?,
        };

        // `None` until something of the file has been taken.
        let mut taken = stored.map(|progress| progress.offset).max(self.inherited_offset(&candidate));
        let mut checks_rest = true;
        let mut tracked = Instant::now();
        while taken.is_none_or(|offset| offset < len) {
            let listed = candidate.clone();
            let read = move |settings: &Settings| {
                (read_piece(settings, &mut file, &listed, taken.unwrap_or(0), checks_rest), file)
            };
            let piece;
            (piece, file) = shared.offload(read).await;
            checks_rest = false;
            let Some(Piece { mut batch, end, cuts }) = piece? else {
                return taken.map_or(Ok(false), |offset| Err(SetAside::Changed(offset)));
            };
            // As in Flume, a file without events leaves a trace.
            if taken.is_none() && batch.count == 0 {
                batch.push(&shared.settings.headers_for(&candidate.path), b"");
            }
            if shared.put(batch.finish(), Progress { id, len, modified_ms, offset: end }).await {
                shared.intake.note_cut_lines(cuts);
                taken = Some(end);
            }
            let stops = shared.stop.is_cancelled() && taken != Some(len);
            if let Some(offset) =
                taken.filter(|offset| *offset < len && (stops || tracked.elapsed() >= TRACKER_INTERVAL))
            {
                self.write_tracker(candidate.path.clone(), offset).await;
                tracked = Instant::now();
            }
            if stops {
                return Ok(false);
            }
        }
        self.complete(candidate, file).await
    }

    async fn write_tracker(&self, file: PathBuf, offset: u64) {
        if let Err(error) = self.shared.offload(move |settings| tracker::write(settings, &file, offset)).await {
            tracing::warn!(
                source = self.shared.intake.name,
                "cannot write the tracker that Flume would need to take over again: {error}"
            );
        }
    }

    async fn complete(&mut self, candidate: Candidate, file: File) -> Result<bool, SetAside> {
        let listed = candidate.clone();
        let complete = move |settings: &Settings| {
            if Stat::from(std::fs::metadata(&listed.path).map_err(SetAside::NotCompleted)?) != listed.stat {
                return Err(SetAside::Changed(listed.stat.len));
            }
            directory::complete(settings, &listed.path).map_err(SetAside::NotCompleted)?;
            tracker::remove(settings);
            Ok(())
        };
        self.shared.offload(complete).await?;
        self.shared.intake.bookmarks.remove(&key_of(candidate.stat.id));
        if self.inherited_offset(&candidate).is_some() {
            self.inherited = None;
        }
        self.watched.truncate(WATCHED_FILES - 1);
        self.watched.push_front(Completed { candidate, file, at: Instant::now() });
        Ok(true)
    }

    fn show(&self, queue: &[Candidate]) {
        let mut reading = Reading {
            files: Some(queue.len() as u64),
            unread_bytes: queue.iter().map(|candidate| candidate.stat.len).sum(),
            ..Reading::default()
        };
        let set_aside = self
            .set_aside
            .iter()
            .map(|(path, aside)| Problem::new(ProblemKind::FileSetAside, format!("{} {}", path.display(), aside.why)));
        let grown = self.grown.keys().map(|path| {
            let remedy = "Move files into the directory only when they are finished, or use TAILDIR";
            Problem::new(
                ProblemKind::LinesLost,
                format!(
                    "{} has grown after it was completed, and its new lines are not taken. {remedy}",
                    path.display()
                ),
            )
        });
        reading.set_problems(self.listing_problems.iter().cloned().chain(grown).chain(set_aside));
        self.shared.shown.lock().reading = reading;
    }
}

#[async_trait::async_trait]
impl Source for SpoolSource {
    async fn start(&self) {
        tracing::info!(source = self.shared.intake.name, "reading {}", self.shared.settings);
        let task = Task {
            shared: self.shared.clone(),
            inherited: None,
            set_aside: BTreeMap::new(),
            listing_problems: Vec::new(),
            watched: VecDeque::new(),
            grown: BTreeMap::new(),
        };
        self.shared.env.spawn(self.tasks.track_future(task.run()));
    }

    async fn stop(&self) {
        self.shared.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    fn obstacle(&self) -> Option<String> {
        self.shared.stop.is_cancelled().then(|| "it is stopping".to_owned())
    }

    fn behind(&self) -> Duration {
        self.shared.shown.lock().caught_up.map_or(Duration::MAX, |time| time.elapsed())
    }

    fn reading(&self) -> Option<Reading> {
        let shown = self.shared.shown.lock().reading.clone();
        Some(Reading { what: self.shared.settings.to_string(), files: shown.files.or(Some(0)), ..shown })
    }
}
