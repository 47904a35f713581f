//! `millpond drain`.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::control::Which;
use crate::app::monitor::Report;
use crate::app::monitor::request::Request;
use crate::tools::output::say;

pub fn run(which: &Which) -> Result<()> {
    let mut next_word = Instant::now();
    let mut left_behind = Vec::new();
    let mut unanswered_creates = Vec::new();
    let mut pending_directories = Vec::new();
    let mut done = false;
    let mut unmatched = Vec::new();
    let peer = which.one()?;
    let channels = peer.report()?.status.channels;
    let renamed: Vec<_> = channels.iter().flat_map(|channel| super::rejects::renamed_files(&channel.dir)).collect();
    for Report { status, .. } in peer.ask::<Report>(&Request::Drain)?.map_while(Result::ok) {
        left_behind = [&status.left_behind[..], &status.flume_backlogs].concat();
        unanswered_creates.clone_from(&status.unanswered_creates);
        pending_directories.clone_from(&status.pending_directories);
        unmatched.clone_from(&status.unmatched_left_behind);
        done = status.channels.is_empty();
        if !done && Instant::now() >= next_word {
            next_word += Duration::from_secs(5);
            let (events, files) = status
                .channels
                .iter()
                .fold((0, 0), |(events, files), channel| (events + channel.undelivered, files + channel.files.len()));
            say(format!("draining: {events} events to deliver, {files} files to finish"))?;
            let faults = status
                .sinks
                .iter()
                .flat_map(|sink| sink.view.paused.iter().chain(sink.view.parked.first().map(|parked| &parked.error)));
            let stuck =
                status.channels.iter().filter_map(|channel| channel.files.iter().find_map(|file| file.error.as_ref()));
            let stuck = stuck.chain(status.channels.iter().filter_map(|channel| channel.shipping_error.as_ref()));
            let of_markers = status.partitions.iter().filter_map(|view| view.failures.first());
            let of_markers: Vec<_> = of_markers
                .map(|failure| format!("{} fails at {}: {}", failure.step, failure.directory, failure.error))
                .collect();
            faults.chain(stuck).chain(&of_markers).try_for_each(|fault| say(format!("  waiting, because {fault}")))?;
        }
    }
    ensure!(done, "the agent ended before the drain was done. Start it, and drain again");
    if !unanswered_creates.is_empty() {
        say(
            "These files did not exist just now, but a create that got no answer may still make them. They would be empty; delete them if they appear:",
        )?;
        unanswered_creates.iter().try_for_each(|file| say(format!("  {file}")))?;
    }
    if !pending_directories.is_empty() {
        say(
            "Another collector of the same path will write the manifest and the marker of these directories. If there is none, run `millpond mark --again` for them:",
        )?;
        pending_directories.iter().try_for_each(|directory| say(format!("  {directory}")))?;
    }
    for file in &unmatched {
        say(format!("{file} holds events that match no channel. Keep it if you want them."))?;
    }
    for file in &renamed {
        let advice = if file.ends_with(crate::journal::rejects::REPLACED_BY_REPLAY) {
            "holds the rejects that a replay has replaced. Keep it if Kafka no longer had their records"
        } else {
            "is a renamed reject file. Keep it, unless you have sent its events again"
        };
        say(format!("{} {advice}.", file.display()))?;
    }
    ensure!(left_behind.is_empty(), "the agent has exited, but {}", left_behind.join("; and "));
    Ok(say("Everything is delivered, and the agent has exited.")?)
}
