//! Finding the running collector, and `millpond tail` and `millpond drain`.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use super::launch::StateDir;
use super::shared::show_headers;
use crate::app::monitor::control::Peer;
use crate::app::monitor::request::Request;
use crate::base::event::Filter;
use crate::sink::Sample;
use crate::tools::output::say;

/// The directory in which the systemd unit and the image keep their state.
const SERVICE_DIR: &str = "/var/lib/millpond";

#[derive(clap::Args)]
pub struct Which {
    /// The agent's name, or NAME-PID, if several agents run on this machine
    #[arg(short, long)]
    name: Option<String>,
    #[command(flatten)]
    state: StateDir,
}

#[derive(clap::Args)]
pub struct FilterFlags {
    /// Only the events of this sink
    #[arg(long)]
    sink: Option<String>,
    /// Only the events with this header. It may be given several times
    #[arg(long = "where", value_name = "NAME=VALUE", value_parser = name_and_value)]
    conditions: Vec<(String, String)>,
}

impl FilterFlags {
    pub fn get(&self) -> Filter {
        Filter { sink: self.sink.clone(), headers: self.conditions.clone() }
    }
}

pub fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write NAME=VALUE")
}

#[derive(clap::Args)]
pub struct TailArgs {
    #[command(flatten)]
    which: Which,
    #[command(flatten)]
    filter: FilterFlags,
    /// The same as --where
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    header: Vec<(String, String)>,
    /// Print each event as JSON
    #[arg(long)]
    json: bool,
    /// Stop after this many events
    #[arg(long, value_name = "EVENTS")]
    count: Option<usize>,
}

pub fn running(state: &StateDir) -> Result<Vec<Peer>> {
    let dirs: Vec<_> =
        state.get().into_iter().chain(state.state_dir.is_none().then(|| PathBuf::from(SERVICE_DIR))).collect();
    for dir in &dirs {
        match Peer::all(dir) {
            Ok(peers) if !peers.is_empty() => return Ok(peers),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!("only the agent's user may look into {}. Run this as that user", dir.display())
            }
            _ => {}
        }
    }
    let dirs: Vec<_> = dirs.iter().map(|dir| dir.display().to_string()).collect();
    bail!(
        "no agent runs with its state in {}. Start it, or run this as the agent's user and with the same --state-dir",
        dirs.join(" or ")
    )
}

impl Which {
    pub fn all(&self) -> Result<Vec<Peer>> {
        let mut peers = running(&self.state)?;
        let names = peers.iter().map(|peer| peer.name.clone()).collect::<Vec<_>>().join(", ");
        peers.retain(|peer| {
            self.name.as_ref().is_none_or(|name| {
                peer.name == *name || peer.name.rsplit_once('-').is_some_and(|(agent, _)| agent == name)
            })
        });
        ensure!(!peers.is_empty(), "no such agent runs. There are: {names}");
        Ok(peers)
    }

    pub fn one(&self) -> Result<Peer> {
        let mut peers = self.all()?;
        ensure!(
            peers.len() == 1,
            "several agents run. Choose with -n: {}",
            peers.iter().map(|peer| &*peer.name).collect::<Vec<_>>().join(", ")
        );
        Ok(peers.remove(0))
    }
}

pub fn tail(args: &TailArgs) -> Result<()> {
    let peer = args.which.one()?;
    let mut filter = args.filter.get();
    filter.headers.extend(args.header.clone());
    if let Some(wanted) = &filter.sink {
        let sinks: Vec<_> = peer.report()?.status.sinks.into_iter().map(|sink| sink.name).collect();
        ensure!(sinks.contains(wanted), "the agent has no sink {wanted}. There are: {}", sinks.join(", "));
    }
    for sample in peer.ask::<Sample>(&Request::Tail(filter))?.take(args.count.unwrap_or(usize::MAX)) {
        let sample = sample?;
        if args.json {
            crate::tools::output::say_json(&sample)?;
        } else {
            say(format!(
                "{} {} {} {}",
                sample.sink,
                sample.destination,
                show_headers(&sample.event.headers),
                String::from_utf8_lossy(&sample.event.body()?)
            ))?;
        }
    }
    Ok(())
}
