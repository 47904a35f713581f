//! The task of a TAILDIR source: it waits for changes, lets the follower read, and puts the lines with their bookmarks.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::files::{FileId, Files};
use super::follower::{Follower, Place};
use super::index::Key;
use super::position_file::PositionFile;
use super::reading::Lines;
use super::settings::{Group, Settings};
use super::suspect::Suspect;
use crate::base::env::Env;
use crate::base::limits::{MIB, REFUSAL_PAUSE, TAIL_PACE};
use crate::intake::batcher::{Arrival, Refusal};
use crate::source::intake::Intake;
use crate::source::interface::{Problem, ProblemKind, Reading, Source};

/// What the keys of the bookmarks begin with. A file's has its [`Place`], and a group's the time since it is followed.
const FILE: &str = "file ";
const GROUP: &str = "group ";
/// What the key of a [`SavedSuspect`] begins with.
const SUSPECT: &str = "suspect ";
/// The key of the checksum of the last position file that was taken over.
const TAKEN_OVER: &str = "position-file";
const LARGEST_POSITION_FILE: usize = 64 * MIB;
/// The time between two looks at the open files.
const TICK: Duration = Duration::from_secs(1);
/// Such a look passes over all followed files. So the pause grows by one `TICK` for every so many of them, up to `MOST_TICKS`.
const FILES_FOR_A_TICK: usize = 4096;
const MOST_TICKS: usize = 5;
/// The longest time between two surveys. They find the changes that the kernel does not tell, as on NFS.
const LONGEST_SURVEY_PAUSE: Duration = Duration::from_secs(60);

pub struct TailSource {
    shared: Arc<Shared>,
    descriptors: Arc<Semaphore>,
    tasks: TaskTracker,
}

struct Shared {
    env: Env,
    files: Arc<dyn Files>,
    settings: Arc<Settings>,
    intake: Arc<Intake>,
    stop: CancellationToken,
    shown: Mutex<Shown>,
}

#[derive(Default)]
struct Shown {
    reading: Reading,
    caught_up: Option<Instant>,
    /// Why the source has not begun to read.
    obstacle: Option<String>,
    position_file_error: Option<io::Error>,
}

/// When each kind of work is due next.
struct Schedule {
    tick: Instant,
    /// A survey that is needed waits until then, so that a directory with many files cannot take all the time.
    earliest_survey: Instant,
    latest_survey: Instant,
    position_file: Instant,
}

struct Task {
    shared: Arc<Shared>,
    /// `None` while it works on another thread.
    follower: Option<Box<Follower>>,
    schedule: Schedule,
    most_events: u32,
    /// Whether a position has changed since the position file was written.
    has_moved: bool,
    /// The suspects that have a bookmark.
    saved_suspects: BTreeSet<SavedSuspect>,
}

/// What recognizes a suspect at the next start, even if it has been renamed or compressed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct SavedSuspect {
    id: FileId,
    modified_ms: i64,
}

impl SavedSuspect {
    fn key(&self) -> String {
        format!("{SUSPECT}{} {} {}", self.id.device, self.id.inode, self.modified_ms)
    }
}

fn group_key(group: &Group) -> String {
    format!("{GROUP}{group}")
}

impl TailSource {
    pub fn new(
        env: &Env,
        files: Arc<dyn Files>,
        settings: Settings,
        intake: Arc<Intake>,
        descriptors: Arc<Semaphore>,
    ) -> Self {
        let shared = Shared {
            env: env.clone(),
            files,
            settings: Arc::new(settings),
            intake,
            stop: CancellationToken::new(),
            shown: Mutex::default(),
        };
        Self { shared: Arc::new(shared), descriptors, tasks: TaskTracker::new() }
    }
}

impl Shared {
    fn read_position_file(&self) -> io::Result<PositionFile> {
        let mut file = match self.files.open(&self.settings.position_file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(PositionFile::default()),
            file => file?,
        };
        let stat = file.stat()?;
        let bytes = file.read(0, LARGEST_POSITION_FILE.min(stat.len as usize))?;
        Ok(PositionFile::parse(&bytes, stat.modified_ms)?)
    }
}

impl Task {
    fn follower(&mut self) -> &mut Follower {
        self.follower.as_mut().expect("the follower is back whenever the task runs")
    }

    async fn offload<T: Send + 'static>(&mut self, work: impl FnOnce(&mut Follower) -> T + Send + 'static) -> T {
        let mut follower = self.follower.take().expect("the follower is back whenever the task runs");
        let (result, follower) = self.shared.env.offload(move || (work(&mut follower), follower)).await;
        self.follower = Some(follower);
        result
    }

    async fn run(mut self) {
        let stop = self.shared.stop.clone();
        while let Err(error) = self.resume().await {
            let path = self.shared.settings.position_file.display();
            let why = format!(
                "cannot take over {path}: {error}. Correct it, or delete it to read all files from their start"
            );
            tracing::error!(source = self.shared.intake.name, "{why}");
            self.shared.shown.lock().obstacle = Some(why);
            if stop.run_until_cancelled(sleep(TICK)).await.is_none() {
                return;
            }
        }
        self.shared.shown.lock().obstacle = None;
        loop {
            let began = Instant::now();
            self.take_one_batch().await;
            if stop.run_until_cancelled(self.wait_for_work(began)).await.is_none() || stop.is_cancelled() {
                break;
            }
        }
        self.shared.shown.lock().reading = self.follower().reading();
        self.write_position_file().await;
    }

    /// Goes on from the bookmarks, unless there are none yet, or Flume has read the files since they were made.
    async fn resume(&mut self) -> io::Result<()> {
        let shared = self.shared.clone();
        let Shared { intake, settings, .. } = &*shared;
        let bookmarks = &intake.bookmarks;
        let mut places = BTreeMap::<Key, Place>::new();
        places.extend(bookmarks.all(FILE).into_iter().filter_map(|(key, place)| Some((key.parse().ok()?, place))));
        let groups: BTreeMap<String, i64> = bookmarks.all(GROUP);
        let own = shared.clone();
        let position_file = match shared.env.offload(move || own.read_position_file()).await {
            Err(error) if groups.is_empty() => return Err(error),
            read => read.unwrap_or_default(),
        };
        let is_of_these_files =
            position_file.entries.iter().any(|entry| settings.group_of(Path::new(&entry.file)).is_some());
        let is_new = position_file.is_foreign && bookmarks.get(TAKEN_OVER) != Some(position_file.checksum);
        let takes_over = is_of_these_files && (groups.is_empty() || is_new);

        let suspects = BTreeSet::from_iter(bookmarks.all::<SavedSuspect>(SUSPECT).into_values());
        self.saved_suspects.clone_from(&suspects);
        let follower = self.follower();
        follower.resume(places);
        let mut drafts = Vec::new();
        if takes_over {
            tracing::info!(
                source = intake.name,
                "reading goes on from the positions in {}",
                settings.position_file.display()
            );
            for key in Vec::from_iter(follower.followed.keys().copied()) {
                follower.forget(key);
            }
            drafts.push(bookmarks.draft(TAKEN_OVER, &position_file.checksum));
            follower.inherited = Some(position_file);
        } else {
            follower.followed_since_ms =
                settings.groups.iter().map(|group| groups.get(&group.to_string()).copied()).collect();
            follower.suspects =
                suspects.into_iter().map(|saved| (saved.id, Suspect::new(saved.modified_ms, None))).collect();
            // The last run may have left positions for a group that it could not look at.
            follower.inherited = follower.followed_since_ms.contains(&None).then_some(position_file);
        }
        self.offload(Follower::survey).await;
        self.save_bookmarks(drafts).await;
        Ok(())
    }

    async fn wait_for_work(&mut self, last_batch: Instant) {
        let Self { schedule, follower: Some(follower), .. } = self else { return };
        let survey = if follower.needs_survey { schedule.earliest_survey } else { schedule.latest_survey };
        if follower.has_lines_to_read() {
            return;
        }
        let changed = async {
            match &follower.watcher {
                Some(watcher) => watcher.changed().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            () = changed => {}
            () = sleep_until(schedule.tick.min(survey)) => {}
        }
        sleep_until(last_batch + TAIL_PACE).await;
    }

    async fn take_one_batch(&mut self) {
        let now = Instant::now();
        let is_tick = now >= self.schedule.tick;
        let may_survey = now >= self.schedule.earliest_survey;
        let must_survey = now >= self.schedule.latest_survey;
        let most_events = self.most_events;
        let look = move |follower: &mut Follower| {
            if let Some(watcher) = &follower.watcher {
                follower.notice(watcher.take());
            }
            let surveys =
                must_survey || may_survey && (follower.needs_survey || is_tick && !follower.suspects.is_empty());
            let survey_time = surveys.then(|| {
                let began = Instant::now();
                follower.survey();
                began.elapsed()
            });
            if is_tick {
                follower.look_at_open_files();
            }
            (survey_time, follower.read(most_events))
        };
        let (survey_time, lines) = self.offload(look).await;
        if let Some(time) = survey_time {
            self.schedule.earliest_survey = now + time * 10;
            self.schedule.latest_survey = now + (time * 1000).clamp(TICK, LONGEST_SURVEY_PAUSE);
            self.save_bookmarks(Vec::new()).await;
        }
        self.put(lines).await;

        self.follower().note_progress(now);
        self.shared.shown.lock().caught_up = self.follower().caught_up;
        if is_tick {
            let ticks = (1 + self.follower().followed.len() / FILES_FOR_A_TICK).min(MOST_TICKS);
            self.schedule.tick = now + TICK * ticks as u32;
            self.shared.shown.lock().reading = self.follower().reading();
        }
        if now >= self.schedule.position_file {
            self.schedule.position_file = now + self.shared.settings.position_interval;
            self.write_position_file().await;
        }
    }

    /// Saves what a survey has changed, so that no later bookmark reaches the disk without it.
    async fn save_bookmarks(&mut self, mut drafts: Vec<crate::journal::Bookmark>) {
        let shared = self.shared.clone();
        let bookmarks = &shared.intake.bookmarks;
        let follower = self.follower();
        for (group, since_ms) in shared.settings.groups.iter().zip(&follower.followed_since_ms) {
            if since_ms.is_some() && bookmarks.get(&group_key(group)) != *since_ms {
                drafts.push(bookmarks.draft(&group_key(group), since_ms));
            }
        }
        let mut forgotten = Vec::new();
        for key in std::mem::take(&mut follower.unsaved) {
            match follower.followed.get(&key) {
                Some(file) => drafts.push(bookmarks.draft(&format!("{FILE}{key}"), &file.place)),
                None => forgotten.push(format!("{FILE}{key}")),
            }
        }
        let suspects: BTreeSet<_> = follower
            .suspects
            .iter()
            .map(|(id, suspect)| SavedSuspect { id: *id, modified_ms: suspect.first_modified_ms })
            .collect();
        drafts.extend(suspects.difference(&self.saved_suspects).map(|new| bookmarks.draft(&new.key(), new)));
        forgotten.extend(self.saved_suspects.difference(&suspects).map(SavedSuspect::key));
        self.saved_suspects = suspects;
        if !drafts.is_empty() || !forgotten.is_empty() {
            bookmarks.change(&drafts, &forgotten);
            bookmarks.save().await;
            self.has_moved = true;
        }
    }

    /// Lines that are refused are read again later.
    async fn put(&mut self, Lines { batch, advances, cuts }: Lines) {
        if advances.is_empty() {
            return;
        }
        let intake = self.shared.intake.clone();
        let events = batch.count;
        let drafts =
            advances.iter().map(|advance| intake.bookmarks.draft(&format!("{FILE}{}", advance.key), &advance.place));
        intake.stats.batches.add(1);
        match intake.put_with_bookmarks(batch.finish(), Arrival::fetched(), drafts.collect()).await {
            Ok(()) => {
                intake.stats.batches_accepted.add(1);
                intake.note_cut_lines(cuts);
                self.follower().advance(advances);
                self.most_events = self.most_events.saturating_add(self.most_events / 8 + 1);
                self.has_moved = true;
            }
            Err(Refusal::TooLarge) => self.most_events = (events / 2).max(1),
            Err(refusal) => {
                tracing::warn!(source = intake.name, "lines wait in their files: {refusal}");
                self.offload(Follower::open_waiting_files).await;
                self.shared.stop.run_until_cancelled(sleep(REFUSAL_PAUSE)).await;
            }
        }
    }

    async fn write_position_file(&mut self) {
        if !self.has_moved {
            return;
        }
        let write =
            |follower: &mut Follower| follower.files.replace(&follower.settings.position_file, &follower.positions());
        let result = self.offload(write).await;
        self.has_moved = result.is_err();
        self.shared.shown.lock().position_file_error = result.err();
    }
}

#[async_trait::async_trait]
impl Source for TailSource {
    async fn start(&self) {
        let Shared { env, files, settings, intake, .. } = &*self.shared;
        tracing::info!(source = intake.name, "reading {settings}");
        let follower =
            Follower::new(env.clone(), intake.name.clone(), settings.clone(), files.clone(), self.descriptors.clone());
        let now = Instant::now();
        let task = Task {
            shared: self.shared.clone(),
            follower: Some(Box::new(follower)),
            schedule: Schedule { tick: now, earliest_survey: now, latest_survey: now + TICK, position_file: now },
            most_events: u32::MAX,
            has_moved: true,
            saved_suspects: BTreeSet::new(),
        };
        env.spawn(self.tasks.track_future(task.run()));
    }

    async fn stop(&self) {
        self.shared.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    fn obstacle(&self) -> Option<String> {
        let is_stopping = self.shared.stop.is_cancelled();
        self.shared.shown.lock().obstacle.clone().or_else(|| is_stopping.then(|| "it is stopping".to_owned()))
    }

    fn behind(&self) -> Duration {
        self.shared.shown.lock().caught_up.map_or(Duration::MAX, |time| time.elapsed())
    }

    fn reading(&self) -> Option<Reading> {
        let settings = &self.shared.settings;
        let shown = self.shared.shown.lock();
        let mut reading =
            Reading { what: settings.to_string(), files: shown.reading.files.or(Some(0)), ..shown.reading.clone() };
        reading.problems.extend(shown.position_file_error.as_ref().map(|error| {
            let path = settings.position_file.display();
            let remedy = "Let this user write its directory, or name another positionFile";
            Problem::new(
                ProblemKind::PositionFile,
                format!("cannot write {path}, which Flume would need to take over again: {error}. {remedy}"),
            )
        }));
        Some(reading)
    }
}
