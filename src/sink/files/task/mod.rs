//! The task of a sink that writes files. It waits for neither store nor disk: jobs do that, and report back.

mod obstacles;
mod report;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::mpsc;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep_until};

use super::dispatch::Dispatcher;
use super::faults::Faults;
use super::open_files::OpenFiles;
use super::schema_wait::SchemaWait;
use super::settings::Settings;
use super::tables::Tables;
use super::window::Window;
use super::windows::{Incoming, Origin, Windows};
use super::writer::FileReport;
use crate::base::limits::{LARGE_RECORD_IDLE, SINK_TICK};
use crate::commit::Recovery;
use crate::partition::PartitionTracker;
use crate::sink::handle::{Condition, Handle, Question, View};
use crate::sink::pool::{Context, Pool};
use report::JobReport;

/// While parked events are replayed, they get so many windows for each one of new records. So a replay ends even under
/// full load.
const REPLAY_SHARE: u32 = 4;
/// How many parked directories `status` names.
const PARKED_SHOWN: usize = 100;

struct Sink {
    settings: Arc<Settings>,
    context: Arc<Context>,
    tracker: Option<Arc<PartitionTracker>>,
    windows: Windows,
    /// The window that is being dispatched.
    window: Option<Window>,
    schema_wait: SchemaWait,
    dispatcher: Dispatcher,
    faults: Faults,
    /// Since when the sink cannot dispatch, for want of memory, of room for a file, or of a working store.
    blocked_since: Option<Instant>,
    /// How many windows of replayed records there have been since the last window of new ones.
    replayed_in_a_row: u32,
    file_reports: mpsc::UnboundedReceiver<FileReport>,
    job_reports: mpsc::UnboundedReceiver<JobReport>,
    report_job: mpsc::UnboundedSender<JobReport>,
    /// How many jobs other than those of files have not reported yet.
    running_jobs: usize,
    is_writing_rejects: bool,
    questions: mpsc::UnboundedReceiver<Question>,
}

pub fn start(
    handle: Arc<Handle>,
    settings: Settings,
    recovery: Arc<Recovery>,
    pool: Arc<Pool>,
    tracker: Option<Arc<PartitionTracker>>,
) {
    pool.sinks.fetch_add(1, Relaxed);
    let settings = Arc::new(settings);
    let channel = recovery.committer.channel.clone();
    let context = Context::new(recovery, pool, handle, settings.safety());
    let (report_file, file_reports) = mpsc::unbounded_channel();
    let (report_job, job_reports) = mpsc::unbounded_channel();
    let (ask, questions) = mpsc::unbounded_channel();
    *context.handle.questions.lock() = Some(ask);

    let files = OpenFiles::new(settings.clone(), context.clone(), report_file);
    let mut dispatcher = Dispatcher::new(settings.clone(), context.clone(), tracker.clone(), files);
    if let Some(description) = settings.description() {
        for id in context.recovery.adopt(&description) {
            dispatcher.reopen(id);
        }
    }
    let sink = Sink {
        windows: Windows::new(context.clone(), settings.clone()),
        window: None,
        schema_wait: SchemaWait::default(),
        settings,
        context,
        tracker,
        dispatcher,
        faults: Faults::default(),
        blocked_since: None,
        replayed_in_a_row: 0,
        file_reports,
        job_reports,
        report_job,
        running_jobs: 0,
        is_writing_rejects: false,
        questions,
    };
    channel.spawn(sink.run());
}

impl Sink {
    async fn run(mut self) {
        let mut next_tick = Instant::now();
        while !self.context.handle.is_stopping() {
            let now = Instant::now();
            self.read_messages(now);
            if now >= next_tick {
                self.tick(now);
                next_tick = now + SINK_TICK;
            }
            self.dispatcher.files.start_jobs(now);
            let has_memory = !self.dispatcher.files.free_memory_if_short(now);
            let may_go_on = has_memory && self.may_dispatch();
            if may_go_on {
                self.take_records(now);
                let has_got_further = self.dispatch_some(now);
                // Even a step that has to wait may have closed a file to make room.
                self.dispatcher.files.start_jobs(now);
                if has_got_further {
                    self.blocked_since = None;
                    yield_now().await;
                    continue;
                }
            }
            let is_blocked = !may_go_on || self.window.is_some();
            self.blocked_since = is_blocked.then(|| self.blocked_since.unwrap_or(now));
            self.wait(has_memory, next_tick, now).await;
        }
        self.finish().await;
    }

    fn read_messages(&mut self, now: Instant) {
        while let Ok(report) = self.file_reports.try_recv() {
            self.file_reported(report, now);
        }
        while let Ok(report) = self.job_reports.try_recv() {
            self.job_ended(report, now);
        }
        if let Ok(question) = self.questions.try_recv() {
            self.answer(question);
        }
    }

    /// Waits for anything that lets the sink get further.
    async fn wait(&mut self, has_memory: bool, next_tick: Instant, now: Instant) {
        let may_go_on = has_memory && self.may_dispatch();
        let wants_window = may_go_on && self.window.is_none() && !self.schema_wait.is_waiting();
        let wants_records = may_go_on && self.windows.has_room();
        let wants_new = wants_records && self.wants_new_record();
        let wants_replayed = wants_records && self.wants_replayed_record();
        let window_deadline = self.windows.deadline().filter(|_| may_go_on);
        let next_look = self.dispatcher.files.next_look;
        // An idle sink has no ticks, so that it costs no CPU.
        let is_idle = self.takes_new() && self.is_idle();
        if is_idle {
            self.publish();
        }
        tokio::select! {
            biased;
            () = self.context.handle.stop.cancelled() => {}
            Some(report) = self.file_reports.recv() => self.file_reported(report, Instant::now()),
            Some(report) = self.job_reports.recv() => self.job_ended(report, Instant::now()),
            Some(question) = self.questions.recv() => self.answer(question),
            () = self.dispatcher.files.memory.freed(), if !has_memory => {}
            () = sleep_until(next_look), if !has_memory && next_look > now => {}
            () = self.windows.oldest_is_made(), if wants_window => {}
            () = self.dispatcher.parking.replay.readable(), if wants_replayed => {}
            () = self.context.channel.readable(), if wants_new => {}
            () = sleep_until(window_deadline.unwrap_or(now)), if window_deadline.is_some() => {}
            () = sleep_until(next_tick), if !is_idle => {}
        }
    }

    /// Tells the intake which events of a batch this sink would reject or park, before the batch is appended.
    fn answer(&mut self, Question { batch, received_ms, answer }: Question) {
        let _ = answer.send(self.dispatcher.outlook(&batch, received_ms, Instant::now()));
    }

    fn is_idle(&self) -> bool {
        let Dispatcher { files, parking, rejects, router, .. } = &self.dispatcher;
        router.shapes.tables.as_ref().is_none_or(Tables::is_empty)
            && files.is_empty()
            && parking.is_empty()
            && rejects.is_empty()
            && self.window.is_none()
            && self.windows.is_empty()
    }

    fn may_dispatch(&self) -> bool {
        self.faults.paused().is_none() && !self.dispatcher.rejects.is_full()
    }

    /// Whether the sink may take records from the channel.
    fn takes_new(&self) -> bool {
        let diverts = self.settings.late.divert_to.is_some();
        self.may_dispatch()
            && !self.dispatcher.parking.is_full()
            && !self.context.handle.is_standing_by()
            && self.tracker.as_ref().is_none_or(|tracker| tracker.lets_deliver(diverts))
    }

    fn wants_new_record(&self) -> bool {
        let fits_window = match self.windows.gathers() {
            Some(origin) => origin == Origin::Channel,
            // New events may have to be parked behind the replayed ones, so a replay ends only during a pause in them.
            None => !self.is_replaying() || self.replayed_in_a_row >= REPLAY_SHARE,
        };
        fits_window && self.takes_new()
    }

    fn wants_replayed_record(&self) -> bool {
        self.windows.gathers() != Some(Origin::Channel)
    }

    /// Whether any parked event is on its way from the journal to its file.
    fn is_replaying(&self) -> bool {
        self.dispatcher.parking.has_events_to_replay()
            || self.windows.has_replayed()
            || self.window.as_ref().is_some_and(|window| window.is_replayed)
    }

    /// Gathers the available records into windows. Each window that is due goes to another thread, which sorts and
    /// encodes its events.
    fn take_records(&mut self, now: Instant) {
        let files = self.dispatcher.files.open_count();
        let unit_bytes = self.dispatcher.files.unit_bytes();
        loop {
            let is_replay = self.windows.gathers() == Some(Origin::Parking);
            let ends_replay = is_replay && !self.dispatcher.parking.has_events_to_replay();
            if ends_replay || self.windows.is_due(files, now) {
                self.windows.start(&self.dispatcher.router.shapes, unit_bytes);
                self.replayed_in_a_row = if is_replay { self.replayed_in_a_row + 1 } else { 0 };
            }
            if !self.windows.has_room() {
                return;
            }
            let Some(incoming) = self.windows.take_leftover().or_else(|| self.next_record()) else { return };
            self.windows.add(incoming, files, now);
        }
    }

    fn next_record(&mut self) -> Option<Incoming> {
        let new = if self.wants_new_record() { self.context.channel.take() } else { None };
        let incoming = match new {
            Some(record) => Incoming { record, origin: Origin::Channel },
            None if self.wants_replayed_record() => {
                Incoming { record: self.dispatcher.parking.replay.take()?, origin: Origin::Parking }
            }
            None => return None,
        };
        let stats = &self.context.handle.stats;
        let count = u64::from(incoming.record.batch().count);
        stats.taken.add(count);
        stats.full_batches.add(count / self.settings.batch_size);
        stats.short_batches.add((count % self.settings.batch_size > 0).into());
        Some(incoming)
    }

    /// The oldest window, if it is made and need not wait for schemas.
    fn begin_window(&mut self, now: Instant) -> Option<Window> {
        let lacks_schemas = self.dispatcher.request_schemas(self.windows.oldest()?, now);
        if self.schema_wait.advance(lacks_schemas, now) {
            self.start_probes(now);
            return None;
        }
        let mut window = self.windows.pop()?;
        self.dispatcher.begin(&mut window, now);
        Some(window)
    }

    /// Returns whether it has got further.
    fn dispatch_some(&mut self, now: Instant) -> bool {
        if self.window.is_none() {
            self.window = self.begin_window(now);
        }
        let Some(window) = &mut self.window else { return false };
        let has_got_further = self.dispatcher.step(window, now);
        if self.dispatcher.rejects.is_full() {
            self.write_rejects();
        }
        // A drain stops the sink once all events are routed and none is parked. The window's events count as routed when
        // it is dropped, so the drain must have heard of the parked ones by then.
        let handle = &self.context.handle;
        if self.dispatcher.parking.has_events() && !handle.condition().has_parked_events {
            self.publish();
        }
        let ended = self.window.take_if(|window| window.is_empty());
        if ended.is_some_and(|window| window.is_replayed) && !self.is_replaying() {
            self.dispatcher.parking.tidy();
        }
        has_got_further
    }

    /// Puts all events that the sink has taken and not dispatched back to waiting.
    fn give_windows_back(&mut self) {
        self.window = None;
        self.windows.give_back();
        self.schema_wait.cancel();
        self.dispatcher.parking.replay.rest();
    }

    /// A large record that a sink cannot dispatch must not keep other channels from reading theirs.
    fn let_go_of_large_records(&mut self) {
        self.dispatcher.parking.replay.rest();
        if self.windows.has_large_record() || self.window.as_ref().is_some_and(Window::has_large_record) {
            self.give_windows_back();
        }
    }

    fn tick(&mut self, now: Instant) {
        if self.blocked_since.is_some_and(|since| now >= since + LARGE_RECORD_IDLE) {
            self.let_go_of_large_records();
        }
        let is_replaying = self.is_replaying();
        if !is_replaying {
            self.dispatcher.parking.tidy();
        }
        // During a replay, closing the files of an ended period would make a new file at every tick.
        let closing = self.tracker.as_ref().filter(|_| !is_replaying).map(|tracker| tracker.closing());
        self.dispatcher.files.tick(closing, now);
        self.write_rejects();
        self.start_probes(now);
        self.publish();
    }

    /// Tells the rest of the process how the sink is doing.
    fn publish(&self) {
        let Dispatcher { files, parking, strays, router, .. } = &self.dispatcher;
        let too_many_parked = parking.is_full().then_some("too many directories are parked. Fix some of them");
        let paused = self.faults.paused().or(too_many_parked).map(str::to_owned);
        let parked: Vec<_> = parking.blocked(|path| self.settings.store.url(path)).take(PARKED_SHOWN).collect();
        self.context.handle.set_condition(Condition {
            is_paused: paused.is_some(),
            has_parked_events: parking.has_events(),
            blocked_place: parked.first().map(|first| first.directory.clone()),
        });

        let has_rest = self.settings.tables.as_ref().is_some_and(|tables| tables.mapping.rest.is_some());
        let tables = router.shapes.tables.as_ref();
        self.context.handle.show(View {
            open_files: files.open_count(),
            buffered_bytes: files.memory.used(),
            paused,
            parked_directories: parking.blocked_count(),
            parked_events: parking.events(),
            parked,
            dropped_fields: if has_rest { Default::default() } else { strays.0.clone() },
            rest_fields: if has_rest { strays.0.clone() } else { Default::default() },
            column_findings: tables.map(Tables::findings).unwrap_or_default(),
            collector: None,
            stale_schemas: tables.map(Tables::stale).unwrap_or_default(),
        });
    }

    async fn finish(mut self) {
        // No batch waits for an answer while the files close.
        self.questions.close();
        while self.questions.try_recv().is_ok() {}
        self.windows.give_back_and_wait().await;
        self.give_windows_back();
        self.dispatcher.files.close_where(|_| true);
        loop {
            self.write_rejects();
            self.dispatcher.files.start_jobs(Instant::now());
            if self.dispatcher.files.is_empty() && self.running_jobs == 0 {
                break;
            }
            tokio::select! {
                biased;
                Some(report) = self.file_reports.recv() => self.file_reported(report, Instant::now()),
                Some(report) = self.job_reports.recv() => self.job_ended(report, Instant::now()),
            }
        }
        let context = self.context.clone();
        // Parked events must be waiting again before anyone hears that the sink has stopped.
        drop(self);
        context.pool.sinks.fetch_sub(1, Relaxed);
        context.handle.report_stopped();
    }
}
