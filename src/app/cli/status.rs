//! `millpond status`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};

use super::control::Which;
use super::rejects;
use crate::app::monitor::Report;
use crate::app::pipeline::status::{ChannelStatus, FileStatus, SinkStatus, SourceStatus, Status};
use crate::base::limits::MIB;
use crate::java::time;
use crate::journal::Sums;
use crate::journal::rejects::{Choice, RejectFile};
use crate::partition;
use crate::sink::{CollectorKind, ColumnFindingKind};
use crate::source::{FleetSender, SenderStatus, kafka};
use crate::tools::output::{say, say_json};

/// How many entries of a long list `status` prints. `--json` has more.
const SHOWN: usize = 10;
/// How much of a reject file `status` reads to find its reasons.
const SURVEYED_BYTES: u64 = 4 * MIB as u64;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Print one line of JSON for each agent
    #[arg(long)]
    json: bool,
    /// Refresh every second, with rates
    #[arg(long)]
    watch: bool,
    /// Exit with 1 if anything needs a person
    #[arg(long, conflicts_with = "watch")]
    check: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut before = BTreeMap::<u32, Report>::new();
    loop {
        let mut reports = args.which.all()?.iter().map(|peer| peer.report()).collect::<io::Result<Vec<_>>>()?;
        // The first line must show a fault of any agent.
        reports.sort_by_key(|report| report.faults.is_empty());
        if args.watch && !args.json && io::stdout().is_terminal() {
            write!(io::stdout(), "\x1b[H\x1b[2J")?;
        }
        let is_well = reports.iter().all(|report| report.faults.is_empty() && report.status.not_ready.is_empty());
        for report in reports {
            if args.json {
                say_json(&report)?;
            } else {
                describe(&report, before.get(&report.pid).map(|old| &old.status)).into_iter().try_for_each(say)?;
            }
            before.insert(report.pid, report);
        }
        if !args.watch {
            return Ok(if is_well || !args.check { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}

struct Page<'a> {
    now: &'a Status,
    before: Option<&'a Status>,
    lines: Vec<String>,
}

fn describe(report: &Report, before: Option<&Status>) -> Vec<String> {
    let now = &report.status;
    let mut page = Page { now, before, lines: Vec::new() };
    let mut kinds: Vec<_> = report.faults.iter().map(|fault| &*fault.kind).collect();
    kinds.sort_unstable();
    kinds.dedup();
    let state = if kinds.is_empty() {
        "ready, and nothing needs a person".to_owned()
    } else {
        format!("NEEDS A PERSON ({})", kinds.join(", "))
    };
    page.lines.push(format!(
        "agent {} (Millpond {}, process {}), up {}: {state}",
        report.agent,
        report.version,
        report.pid,
        page.age(now.started_ms)
    ));
    page.lines.extend(report.faults.iter().map(|fault| format!("  {}: {}", fault.kind, fault.text)));
    for source in now.sources.iter() {
        page.source(source);
    }
    for channel in now.channels.iter() {
        page.channel(channel);
    }
    for sink in now.sinks.iter() {
        page.sink(sink);
    }
    for view in &now.partitions {
        let watermark = view.watermark.map_or("none is complete yet".to_owned(), |ms| {
            format!("watermark {}, {} ago", time::show(ms), page.age(ms))
        });
        page.lines.push(format!("partitions of {}: {watermark}", view.path));
        page.list(view.awaited.len(), view.awaited.iter().map(|name| format!("a marker waits for sender {name}")));
        page.lines.extend(
            (view.held_directories > 0).then(|| {
                format!("  {} directories are held up, and only their own markers wait", view.held_directories)
            }),
        );
        page.lines.extend(view.actions_differ.then(|| {
            "  the collectors differ in manifest, marker, table or command, so each acts for itself".to_owned()
        }));
        page.lines.extend(view.merges.as_ref().map(merges));
        page.lines.extend(view.removals.as_ref().map(|stats| removals(stats, view.expired)));
        let failing = |failure: &partition::Failure| {
            format!("{} fails for {}: {}", failure.step, failure.directory, failure.error)
        };
        page.list(view.failures.len(), view.failures.iter().map(failing));
        page.lines
            .extend(view.held_by.iter().map(|name| format!("  a marker waits for {name}; see `millpond partitions`")));
    }
    page.lines
}

fn merges(stats: &partition::MergeStats) -> String {
    let [directories, old_files, new_files, left_alone, abandoned] =
        [&stats.directories, &stats.old_files, &stats.new_files, &stats.left_alone, &stats.abandoned]
            .map(|counter| HumanCount(counter.get()));
    format!(
        "  merged here: {old_files} files into {new_files}, in {directories} directories; {left_alone} files left alone, {abandoned} merges abandoned"
    )
}

fn removals(stats: &partition::retention::RemovalStats, expired: Option<i64>) -> String {
    let until = expired.map(|ms| format!("; periods up to {} have expired", time::show(ms))).unwrap_or_default();
    let directories = HumanCount(stats.directories.get());
    let files = HumanCount(stats.files.get());
    format!(
        "  retention: this collector has deleted {directories} directories, with {} in {files} files{until}",
        HumanBytes(stats.bytes.get())
    )
}

/// Writes an account as an equation. A term that is zero is left out, unless every account has it.
fn equation(sums: &Sums) -> String {
    let term = |events: u64, what: &str| format!("{} {what}", HumanCount(events));
    let if_any = |events: u64, what: &str| (events > 0).then(|| term(events, what));
    let entered = [
        (sums.inherited + sums.retried == 0 || sums.accepted > 0).then(|| term(sums.accepted, "accepted")),
        if_any(sums.inherited, "from the previous run"),
        if_any(sums.retried, "retried"),
        if_any(sums.emitted, "emitted by scripts"),
        if_any(sums.copies, "copies for further channels"),
    ];
    let usual = [term(sums.stored, "stored"), term(sums.waiting, "waiting"), term(sums.rejected, "rejected")];
    let rare = [
        if_any(sums.unmatched, "kept as unmatched"),
        if_any(sums.handed_back, "left to Kafka to hand out again"),
        if_any(sums.lost, "LOST"),
    ];
    let dropped = sums.dropped.iter().map(|(rule, events)| term(*events, &format!("dropped by {rule}")));
    let entered: Vec<_> = entered.into_iter().flatten().collect();
    let fates: Vec<_> = usual.into_iter().chain(rare.into_iter().flatten()).chain(dropped).collect();
    format!("  {} = {}", entered.join(" + "), fates.join(" + "))
}

impl Page<'_> {
    fn age(&self, ms: i64) -> String {
        match (self.now.now_ms - ms).max(0) / 1000 {
            seconds @ ..120 => format!("{seconds} s"),
            seconds @ ..7200 => format!("{} min", seconds / 60),
            seconds @ ..172_800 => format!("{} h", seconds / 3600),
            seconds => format!("{} days", seconds / 86_400),
        }
    }

    /// A counter, with its rate if it has been read before.
    fn count(&self, read: impl Fn(&Status) -> Option<u64>) -> String {
        let total = read(self.now).unwrap_or(0);
        let rate = self.before.and_then(|before| {
            Some(total.checked_sub(read(before)?)? * 1000 / (self.now.now_ms - before.now_ms).max(1) as u64)
        });
        format!("{}{}", HumanCount(total), rate.map(|rate| format!(" ({}/s)", HumanCount(rate))).unwrap_or_default())
    }

    fn list(&mut self, total: usize, lines: impl Iterator<Item = String>) {
        self.lines.extend(lines.take(SHOWN).map(|line| format!("  {line}")));
        self.lines.extend((total > SHOWN).then(|| format!("  and {} more", total - SHOWN)));
    }

    fn source(&mut self, source: &SourceStatus) {
        let accepted =
            self.count(|status| Some(status.sources.iter().find(|one| one.name == source.name)?.stats.accepted.get()));
        if let Some(kafka) = &source.kafka {
            self.kafka(source, kafka, &accepted);
        } else if let Some(reading) = &source.reading {
            let files = reading
                .files
                .map(|files| format!(", {} files with {} unread", HumanCount(files), HumanBytes(reading.unread_bytes)));
            self.lines.push(format!(
                "source {} reads {}: {accepted} events accepted{}",
                source.name,
                reading.what,
                files.unwrap_or_default()
            ));
        } else {
            let address = source.address.map_or("NOT LISTENING".to_owned(), |address| format!("on {address}"));
            self.lines.push(format!(
                "source {} {address}: {} senders, {accepted} events accepted, {} batches refused",
                source.name,
                source.senders.len(),
                source.stats.refused.get()
            ));
        }
        self.lines.push(equation(&source.account));
        if let Some(sample) = source.routing.bad_time.get() {
            let events = source.routing.unreadable_times.get() + source.routing.distant_times.get();
            self.lines.push(format!("  UNREADABLE TIMES in {} events. The last: {sample}", HumanCount(events)));
        }
        self.fleet(source);
        let of_fleet: BTreeSet<_> = source.fleet.iter().map(|sender| sender.address).collect();
        let is_listed = |sender: &&SenderStatus| {
            sender.slow.is_some() || !sender.is_millpond || !of_fleet.contains(&sender.peer.ip())
        };
        let mut senders: Vec<_> = source.senders.iter().filter(is_listed).collect();
        senders.sort_by_key(|sender| (sender.slow.is_none(), std::cmp::Reverse(sender.events)));
        let last =
            |ms: Option<i64>| ms.map_or("silent so far".to_owned(), |ms| format!("the last {} ago", self.age(ms)));
        let lines: Vec<_> = senders
            .iter()
            .map(|sender| {
                let slow = sender.slow.as_ref().map(|frame| {
                    format!(", SLOW: {} of a batch in {} s", HumanBytes(frame.bytes), frame.waited_ms / 1000)
                });
                format!(
                    "sender {}: {} events, {}{}",
                    sender.peer,
                    HumanCount(sender.events),
                    last(sender.last_ms),
                    slow.unwrap_or_default()
                )
            })
            .collect();
        self.list(lines.len(), lines.into_iter());
        let mut troubles: Vec<_> = source.troubles.iter().collect();
        troubles.sort_by_key(|(_, trouble)| std::cmp::Reverse(trouble.last_ms));
        let lines: Vec<_> = troubles.iter().map(|(sender, trouble)| self.trouble(sender, trouble)).collect();
        self.list(lines.len(), lines.into_iter());
    }

    /// Lists the Millponds that send to the source. Those that may need a look come first.
    fn fleet(&mut self, source: &SourceStatus) {
        let is_silent = |sender: &FleetSender| sender.is_silent(self.now.now_ms);
        let mut fleet: Vec<_> = source.fleet.iter().collect();
        fleet.sort_by_key(|sender| std::cmp::Reverse((is_silent(sender), sender.faults > 0, sender.backlog)));
        let describe = |sender: &FleetSender| {
            let mut facts = vec![format!("backlog {}", HumanCount(sender.backlog))];
            facts.push(sender.read_until_ms.map_or("has not yet reported that it is up to date".to_owned(), |ms| {
                format!("has delivered all events older than {}", self.age(ms))
            }));
            facts.extend(is_silent(sender).then(|| format!("SILENT for {}", self.age(sender.heard_ms))));
            facts.extend((sender.faults > 0).then(|| "NEEDS A PERSON: see `millpond status` there".to_owned()));
            format!("Millpond {} at {}: {}", sender.name, sender.address, facts.join(", "))
        };
        let lines: Vec<_> = fleet.into_iter().map(describe).collect();
        self.list(lines.len(), lines.into_iter());
    }

    fn trouble(&self, sender: &std::net::IpAddr, trouble: &crate::source::Trouble) -> String {
        let failure =
            trouble.failures.as_ref().map(|failures| format!(". The last call that failed: {}", failures.cause));
        format!(
            "trouble with {sender}, last {} ago: {} stalled connections closed, {} abandoned batches not kept, {} replies perhaps lost{}",
            self.age(trouble.last_ms),
            trouble.stalls,
            trouble.abandoned_batches,
            trouble.lost_replies,
            failure.unwrap_or_default()
        )
    }

    fn kafka(&mut self, source: &SourceStatus, view: &kafka::View, accepted: &str) {
        self.lines.push(format!(
            "source {} reads {} in group {}: {accepted} events accepted, {} rebalances",
            source.name,
            if view.topics.is_empty() { "no topic yet".to_owned() } else { view.topics.join(", ") },
            view.group,
            source.stats.rebalances.get()
        ));
        self.lines.push(format!(
            "  {} partitions, {} records and {} behind; the whole group {} records",
            view.assigned.len(),
            HumanCount(view.lag_records()),
            self.age(self.now.now_ms.saturating_sub(view.lag_ms)),
            view.group_lag_records.map_or("an unknown number of".to_owned(), |records| HumanCount(records).to_string())
        ));
        let transactions = view.open_transactions.iter().map(|open| {
            format!(
                "{} waits at offset {} for an open transaction, since {} s",
                open.partition,
                open.offset,
                open.open_ms / 1000
            )
        });
        self.list(view.open_transactions.len(), transactions);
        let notes: Vec<_> = view.incidents.iter().filter(|own| own.kind == kafka::IncidentKind::Noted).collect();
        self.list(notes.len(), notes.iter().map(|own| own.text.clone()));
        let mut assigned: Vec<_> = view.assigned.iter().collect();
        assigned.sort_by_key(|own| std::cmp::Reverse(own.lag_records));
        self.list(
            assigned.len(),
            assigned.iter().map(|own| {
                format!("{} at offset {}, {} behind", own.partition, own.offset, HumanCount(own.lag_records))
            }),
        );
    }

    fn channel(&mut self, channel: &ChannelStatus) {
        let oldest = channel.oldest_ms.map(|ms| format!(", the oldest {} old", self.age(ms))).unwrap_or_default();
        let capacity = if channel.draining { String::new() } else { format!(" of {}", HumanCount(channel.capacity)) };
        let state = if channel.draining {
            ", DRAINING"
        } else if channel.full {
            ", FULL"
        } else {
            ""
        };
        self.lines.push(format!(
            "channel {}: backlog {}{capacity}{oldest}{state}",
            channel.name,
            HumanCount(channel.backlog)
        ));
        self.lines.push(format!(
            "  journal {} in {}: {}, {} free",
            channel.journal,
            channel.dir.display(),
            HumanBytes(channel.bytes),
            HumanBytes(channel.free_bytes)
        ));
        self.lines.extend(
            (channel.pending > 0)
                .then(|| format!("  {} events wait for Kafka to confirm their offsets", HumanCount(channel.pending))),
        );
        let doubts = &channel.in_doubt;
        if let Some(oldest_ms) = doubts.oldest_ms {
            let events = HumanCount(doubts.events);
            self.lines.push(format!(
                "  {events} events are in doubt, and have waited {} for {}",
                self.age(oldest_ms),
                doubts.address
            ));
        }
        if doubts.possible_repeats > 0 {
            let events = HumanCount(doubts.possible_repeats);
            self.lines.push(format!("  {events} events in doubt were sent elsewhere, and may be stored twice"));
        }
        self.lines.extend((channel.account.entered() > 0).then(|| equation(&channel.account)));
        self.lines.extend(channel.rejects_go_to.as_ref().map(|place| format!("  its rejects go to {place}")));
        if channel.reject_bytes > 0 {
            self.rejects("REJECTS", &channel.dir.join(RejectFile::Rejects.name()), channel.reject_bytes);
        }
        if channel.unmatched_bytes > 0 {
            self.rejects("UNMATCHED", &channel.dir.join(RejectFile::Unmatched.name()), channel.unmatched_bytes);
        }
        let mut files: Vec<_> = channel.files.iter().collect();
        files.sort_by_key(|file| file.error.is_none());
        let line = |file: &FileStatus| match &file.error {
            Some(error) => format!("CANNOT FINISH {}: {error}", file.path),
            None => format!(
                "open for {}: {} ({} events synced)",
                self.age(file.opened_ms),
                file.path,
                HumanCount(file.events)
            ),
        };
        let lines: Vec<_> = files.into_iter().map(line).collect();
        self.list(lines.len(), lines.into_iter());
    }

    fn rejects(&mut self, title: &str, path: &std::path::Path, bytes: u64) {
        let survey = rejects::survey(path, &Choice::default(), 0, SURVEYED_BYTES).ok();
        let events = survey.as_ref().map(|survey| {
            format!("{}{} event(s), ", if survey.is_partial { "more than " } else { "" }, HumanCount(survey.events))
        });
        self.lines.push(format!(
            "  {title}: {}{} in {}",
            events.unwrap_or_default(),
            HumanBytes(bytes),
            path.display()
        ));
        let reasons = survey.map(|survey| survey.reasons).unwrap_or_default();
        self.list(reasons.len(), reasons.iter().map(|one| format!("  {}: {}", HumanCount(one.events), one.reason)));
    }

    fn sink(&mut self, sink: &SinkStatus) {
        let stored =
            self.count(|status| Some(status.sinks.iter().find(|one| one.name == sink.name)?.stats.stored.get()));
        let stats = &sink.stats;
        let view = &sink.view;
        self.lines.push(match &sink.path {
            Some(address) if let Some(collector) = view.collector => {
                let promise = match collector {
                    CollectorKind::NotReached => "not reached yet",
                    CollectorKind::Flume => "Flume, at least once",
                    CollectorKind::Millpond => "a Millpond, exactly once",
                };
                format!(
                    "sink {} to {address} ({promise}): {stored} events sent, {} rejected",
                    sink.name,
                    stats.rejected.get()
                )
            }
            Some(path) => format!(
                "sink {} to {path}: {stored} events stored, {} rejected, {} late, {} open files",
                sink.name,
                stats.rejected.get(),
                stats.late.get(),
                view.open_files
            ),
            None => format!("sink {}: {stored} events discarded", sink.name),
        });

        self.list(
            view.parked_directories,
            view.parked.iter().map(|parked| {
                format!("PARKED: {} events for {}: {}", HumanCount(parked.events), parked.directory, parked.error)
            }),
        );
        if stats.tombstones.get() > 0 {
            self.lines.push(format!("  {} tombstones have no row", HumanCount(stats.tombstones.get())));
        }
        let notes: Vec<_> =
            view.column_findings.iter().filter(|finding| finding.kind == ColumnFindingKind::Note).collect();
        self.list(notes.len(), notes.iter().map(|note| note.text.clone()));
        let kept = view.rest_fields.iter();
        self.list(
            kept.len(),
            kept.map(|(field, count)| {
                format!(
                    "field {field} has no column, or was rounded or cut: {} value(s) are in the rest column",
                    HumanCount(*count)
                )
            }),
        );
        let dropped = view.dropped_fields.iter();
        self.list(
            dropped.len(),
            dropped.map(|(field, count)| format!("field {field} has no column: dropped {} times", HumanCount(*count))),
        );
    }
}
