//! `millpond rejects`.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use indicatif::HumanCount;

use super::control::{FilterFlags, Which, name_and_value};
use super::shared::show_headers;
use crate::app::monitor::control::Peer;
use crate::app::monitor::request::{RejectsAnswer, RejectsOutcome, Request};
use crate::app::pipeline::status::ChannelStatus;
use crate::base::disk::{Disk, RealDisk};
use crate::base::event::RejectStage;
use crate::intake::rejects::retry::{Options, Order};
use crate::intake::rejects::survey::{Reason, Sample, Survey};
use crate::journal::rejects::{Choice, RejectFile};
use crate::tools::output::{say, say_json};

#[derive(clap::Args)]
pub struct Args {
    /// A reject file, in place of those of the running agent. With --retry, the agent takes its events and deletes it
    #[arg(conflicts_with = "discard")]
    file: Option<PathBuf>,
    #[command(flatten)]
    which: Which,
    /// Only the events that this channel keeps
    #[arg(long)]
    channel: Option<String>,
    #[command(flatten)]
    filter: FilterFlags,
    /// Only the events whose reason holds this text
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    reason: Option<String>,
    /// How many events to show for each reason
    #[arg(long, value_name = "EVENTS", default_value_t = 1)]
    samples: usize,
    /// Try each event again, from the step that rejected it. Exits with 1 if any is rejected again, or cannot be retried
    #[arg(long, conflicts_with = "discard")]
    retry: bool,
    /// With --retry: set a header on each event
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value, requires = "retry")]
    header: Vec<(String, String)>,
    /// With --retry: the step to start from, for events that release 0.1.0 has rejected. Use `sink` also if their channel is gone
    #[arg(long, requires = "retry")]
    stage: Option<Stage>,
    /// With --retry: the source to use if the original one is unknown, or has been removed
    #[arg(long, value_name = "NAME", requires = "retry")]
    source: Option<String>,
    /// With --retry: skip all interceptors, even those that hide personal data
    #[arg(long, requires = "retry")]
    skip_interceptors: bool,
    /// With --retry: for how many seconds at most to watch whether the events come back
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    patience: u32,
    /// Delete the events for good
    #[arg(long)]
    discard: bool,
    /// With --discard: delete all events. Without it, another option must choose some
    #[arg(long, requires = "discard")]
    all: bool,
    /// Print one line of JSON for each reject file, or for each channel that is changed
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Stage {
    /// They pass their source's interceptors and selector
    Interceptors,
    /// They go into the channel that keeps them, and nowhere else
    Sink,
}

/// Sums up a reject file. It stops at the first line that ends past `most_bytes`.
pub fn survey(path: &Path, choice: &Choice, samples: usize, most_bytes: u64) -> io::Result<Survey> {
    let mut survey = Survey::new(path.display().to_string());
    survey.read(&*RealDisk.open(path)?, choice, samples, most_bytes)?;
    Ok(survey)
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let choice = Choice { filter: args.filter.get(), reason: args.reason.clone(), periods: Vec::new() };
    if let Some(file) = args.file.as_ref().filter(|_| !args.retry) {
        return show_file(file, &choice, args).map(|()| ExitCode::SUCCESS);
    }
    ensure!(
        !args.discard || args.all || !choice.is_all(),
        "choose what to discard with --reason, --sink or --where, or give --all"
    );
    let peer = args.which.one()?;
    let mut channels = peer.report()?.status.channels;
    let names = channels.iter().map(|channel| &*channel.name).collect::<Vec<_>>().join(", ");
    channels.retain(|channel| {
        args.channel.as_ref().is_none_or(|name| [&channel.name, &channel.configured_as].contains(&name))
    });
    ensure!(!channels.is_empty(), "the collector has no such channel. There are: {names}");
    let is_well = match &args.file {
        Some(file) => retry_file(&peer, &channels, file, choice, args)?,
        None if args.retry || args.discard => change_all(&peer, &channels, &choice, args)?,
        None => show_all(&peer, &channels, &choice, args).map(|()| true)?,
    };
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn local_files(channel: &ChannelStatus) -> impl Iterator<Item = PathBuf> {
    let paths = RejectFile::ALL.map(|file| channel.dir.join(file.name()));
    paths.into_iter().filter(|path| path.metadata().is_ok_and(|file| file.len() > 0))
}

fn ask(peer: &Peer, channel: &ChannelStatus, request: &Request) -> Result<RejectsAnswer> {
    match peer.ask(request)?.next().transpose()? {
        Some(RejectsAnswer::Failed(why)) => bail!("channel {}: {why}. No event is lost", channel.name),
        Some(answer) => Ok(answer),
        None => bail!("the collector gave no answer. It has ended, or is of an older release. No event is lost"),
    }
}

fn show_all(peer: &Peer, channels: &[ChannelStatus], choice: &Choice, args: &Args) -> Result<()> {
    let mut has_any = false;
    for channel in channels {
        for path in local_files(channel) {
            match show_file(&path, choice, args) {
                // The file has just been shipped to `rejects.path`.
                Err(_) if !path.exists() => {}
                shown => has_any = shown.map(|()| true)?,
            }
        }
        let request =
            Request::SurveyStore { journal: channel.dir.clone(), choice: choice.clone(), samples: args.samples };
        if let Some(destination) = &channel.rejects_go_to
            && let RejectsAnswer::Surveyed(survey) = ask(peer, channel, &request)?
        {
            match survey {
                Some(survey) if survey.events + survey.unreadable_lines > 0 => {
                    has_any = show(&survey, args).map(|()| true)?
                }
                None if !args.json => say(format!("The rejects of channel {} go on to {destination}.", channel.name))?,
                _ => {}
            }
        }
    }
    if !args.json {
        say(match has_any {
            true => {
                "Fix the cause, and then add --retry. To delete these events, add --discard --all. To choose only some, add --reason TEXT."
            }
            false => "There are no rejected events.",
        })?;
    }
    Ok(())
}

fn show_file(path: &Path, choice: &Choice, args: &Args) -> Result<()> {
    let survey =
        survey(path, choice, args.samples, u64::MAX).with_context(|| format!("cannot read {}", path.display()))?;
    show(&survey, args)
}

fn show(survey: &Survey, args: &Args) -> Result<()> {
    if args.json {
        return Ok(say_json(survey)?);
    }
    say(format!("{}: {} event(s)", survey.file, HumanCount(survey.events)))?;
    for Reason { reason, events, samples } in &survey.reasons {
        say(format!("  {}: {reason}", HumanCount(*events)))?;
        for sample in samples {
            say(format!(
                "      {} {} {} {}",
                sample.received,
                place(sample),
                show_headers(&sample.headers),
                sample.body
            ))?;
        }
    }
    if survey.unreadable_lines > 0 {
        say(format!("  {} line(s) are no rejected event. Only --discard --all removes them", survey.unreadable_lines))?;
    }
    Ok(())
}

/// Says where a rejected event has stopped.
fn place(Sample { stage, source, sink, .. }: &Sample) -> String {
    let source = source.as_deref().unwrap_or_default();
    match stage {
        RejectStage::Decoding => format!("source {source}"),
        RejectStage::Interceptors => format!("interceptors of source {source}"),
        RejectStage::Selector => format!("selector of source {source}"),
        RejectStage::Topic => "the channel's topic".to_owned(),
        RejectStage::Sink => format!("sink {sink}"),
        RejectStage::Shipping | RejectStage::Counting | RejectStage::Unknown => format!("sink {sink} or before"),
    }
}

fn order(choice: Choice, file: Option<String>, args: &Args) -> Order {
    let stage = args.stage.map(|stage| match stage {
        Stage::Interceptors => RejectStage::Interceptors,
        Stage::Sink => RejectStage::Sink,
    });
    let options = Options {
        headers: args.header.clone(),
        stage,
        source: args.source.clone(),
        skips_interceptors: args.skip_interceptors,
    };
    Order { choice, retry: args.retry.then_some(options), file }
}

/// Returns false if some events came back, or stay.
fn change_all(peer: &Peer, channels: &[ChannelStatus], choice: &Choice, args: &Args) -> Result<bool> {
    // Chosen beforehand, as an event that comes back may go to the file of another channel.
    let has_rejects =
        |channel: &&ChannelStatus| channel.rejects_go_to.is_some() || local_files(channel).next().is_some();
    let chosen: Vec<_> = channels.iter().filter(has_rejects).collect();
    if chosen.is_empty() && !args.json {
        say("There are no rejected events.")?;
    }
    let mut is_well = true;
    for channel in chosen {
        is_well &= change(peer, channel, order(choice.clone(), None, args), args)?;
    }
    Ok(is_well)
}

fn retry_file(peer: &Peer, channels: &[ChannelStatus], file: &Path, choice: Choice, args: &Args) -> Result<bool> {
    let hint = "If an earlier retry has taken its lines, run `millpond rejects --retry` without it";
    let file = file.canonicalize().with_context(|| format!("cannot read {}. {hint}", file.display()))?;
    let dir = file.parent().unwrap_or(&file);
    let beside = channels.iter().find(|channel| channel.dir.canonicalize().is_ok_and(|own| own == dir));
    let is_live = RejectFile::ALL.iter().any(|live| file.ends_with(live.name()));
    if let Some(channel) = beside.filter(|_| is_live) {
        return change(peer, channel, order(choice, None, args), args);
    }
    ensure!(
        !is_live || !dir.join("lock").exists() || RealDisk.lock(dir).is_ok(),
        "a collector still writes to {}. Retry there, or rename the file first",
        file.display()
    );
    let named = first_channel_in(&file)?;
    let channel = match channels {
        [only] => Some(only),
        _ => channels.iter().find(|channel| Some(&channel.name) == named.as_ref()).or(beside),
    };
    let channel = channel.context("choose the channel that is to keep these events with --channel")?;
    let path = file.to_str().context("the file's path is not UTF-8. Rename it")?;
    change(peer, channel, order(choice, Some(path.to_owned()), args), args)
}

/// It fails unless the file holds rejects, as a retry would delete it.
fn first_channel_in(path: &Path) -> Result<Option<String>> {
    let file = RealDisk.open(path)?;
    let first = crate::journal::rejects::Lines::new(&*file, 0..file.size()?).read()?.and_then(|line| line.content);
    let form = "It must be one JSON object, with a text as body and as each header's value";
    Ok(first.with_context(|| format!("the first line of {} is no rejected event. {form}", path.display()))?.channel)
}

/// The files of rejects in a journal's directory that the collector no longer looks after.
pub fn renamed_files(journal: &Path) -> Vec<PathBuf> {
    let is_the_collectors = |path: &PathBuf| {
        let endings = ["segment", "spare", "damaged", "spill", "staged", "link", "draft", "fetched"];
        RejectFile::ALL.iter().any(|file| path.ends_with(file.name()))
            || path.extension().is_some_and(|own| endings.iter().any(|ending| own == *ending))
    };
    let paths = std::fs::read_dir(journal).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| !is_the_collectors(path) && path.is_file() && first_channel_in(path).is_ok()).collect()
}

/// Returns false if some events came back, or stay.
fn change(peer: &Peer, channel: &ChannelStatus, order: Order, args: &Args) -> Result<bool> {
    let request = Request::ChangeRejects { journal: channel.dir.clone(), order, patience_seconds: args.patience };
    let RejectsAnswer::Changed(outcome) = ask(peer, channel, &request)? else {
        bail!("the collector's answer does not fit")
    };
    let RejectsOutcome { retried, discarded, left } = *outcome;
    let name = &channel.name;
    let came_back = retried.rejected + retried.unmatched;
    if args.json && args.discard {
        say_json(&serde_json::json!({"channel": name, "discarded": discarded, "left": left}))?;
    } else if args.json {
        say_json(&serde_json::json!({
            "channel": name,
            "retried": retried.retried,
            "stored": retried.stored,
            "came_back": came_back,
            "on_their_way": retried.waiting,
            "dropped": retried.dropped,
            "left": left,
        }))?;
    } else if args.discard {
        say(format!("channel {name}: {} event(s) discarded", HumanCount(discarded)))?;
    } else {
        let mut parts =
            vec![format!("{} stored", HumanCount(retried.stored)), format!("{} rejected again", HumanCount(came_back))];
        parts.extend((retried.waiting > 0).then(|| format!("{} safely on their way", HumanCount(retried.waiting))));
        parts.extend(retried.dropped.iter().map(|(rule, events)| format!("{} dropped by {rule}", HumanCount(*events))));
        if let further @ 1.. = retried.copies + retried.emitted {
            parts.push(format!("counting {} that scripts or further channels have added", HumanCount(further)));
        }
        say(format!("channel {name}: {}", parts.join(", ")))?;
    }
    for (why, events) in left.iter().filter(|_| !args.json) {
        say(format!("  {} event(s) stay among the rejects of channel {name}, because {why}", HumanCount(*events)))?;
    }
    Ok(came_back == 0 && left.is_empty())
}
