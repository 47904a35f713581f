//! The collector's process: start, signals, reloads, and the end.

mod flume_backlogs;
mod identity;
mod leftovers;
mod options;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::Instant;

pub use options::{Options, Origin};

use super::config::{self, Agent, Context, Loaded, Output, Severity};
use super::monitor::{Monitor, control, http};
use super::pipeline::register::Remembered;
use super::pipeline::{Pipeline, plan};
use crate::base::env::Env;
use crate::base::limits::Sizes;
use crate::journal::replies::ReplyMarks;
use crate::journal::replies::tmpfs::RealTmpfs;
use crate::net::listen::{Endpoint, bind_udp, listen_on};
use crate::sink::{Pool, Services};
use crate::source;
use flume_backlogs::FlumeBacklogs;
use watch::Watcher;

pub async fn run(options: Options) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let hangup = signal(SignalKind::hangup())?;
    let files = options.origin.read()?;
    let agent = load(&files, options.name.as_deref(), &options.context)?;
    let sizes = Sizes::for_descriptors(crate::base::process::raise_descriptor_limit());
    let env = Env::real(sizes);
    let services = Services::real(options.context.hadoop.clone());
    let tmpfs = RealTmpfs(options.runtime_dir.clone().unwrap_or_else(|| "/dev/shm".into()));
    if options.runtime_dir.is_some() {
        tmpfs.check()?;
    }
    let reply_marks = Arc::new(ReplyMarks::new(Arc::new(tmpfs), env.machine.random()));
    let owner = identity::owner(&agent, &files);
    let remembered = Remembered::new(identity::register(options.context.state_dir.as_deref(), &owner, &agent));
    let make_source = source::factory(env.clone(), services.kafka.clone());
    let pool = Pool::new(crate::base::host::cores(), sizes, services);
    let pipeline = Pipeline::new(env, reply_marks, pool, make_source, remembered);
    let monitor = Arc::new(Monitor {
        pipeline: pipeline.clone(),
        agent: agent.name.clone(),
        reloads: Default::default(),
        drain: Default::default(),
        drained: Default::default(),
        drain_watchers: Default::default(),
    });
    let version = env!("CARGO_PKG_VERSION");
    let time_zone = options.context.zone.to_string();
    tracing::info!(agent = agent.name, most_open_files = sizes.open_files, time_zone, "Millpond {version} starts");

    // The journals come first, as their lock gives the clearest word about a second start.
    let sources = pipeline.apply_intake(&agent, owner).await?;
    let flume_backlogs = FlumeBacklogs::new(pipeline.clone(), agent.flume_dirs.clone());
    tokio::spawn(flume_backlogs.clone().watch());
    if let Some((host, port)) = &options.monitor {
        let listener = listen_on(&Endpoint { host: host.clone(), port: *port, ipv4_only: options.context.ipv4_only() })
            .await
            .with_context(|| format!("cannot open the monitor port {host}:{port}. Free it, or choose another"))?;
        tracing::info!("metrics and health are on http://{}/", listener.local_addr()?);
        tokio::spawn(http::serve(monitor.clone(), listener));
    }
    let state_dir =
        options.context.state_dir.as_deref().ok_or_else(|| std::io::Error::other("there is no home directory"));
    let _socket = state_dir.and_then(|dir| control::listen(monitor.clone(), dir)).inspect_err(|error| {
        tracing::warn!("status, tail and drain are not available, as their socket cannot be made: {error}. Name a short, writable directory with --state-dir");
    });
    pipeline.apply_sinks(&agent).await;
    for source in sources {
        source.start().await;
    }
    options.origin.greet();
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    tokio::spawn(leftovers::watch(pipeline.clone(), options.context.state_dir.clone()));

    let watcher = Watcher::new(&options, files, hangup);
    let drained = tokio::select! {
        () = serve(&monitor, &options, agent, watcher, &flume_backlogs) => true,
        _ = terminate.recv() => false,
        _ = interrupt.recv() => false,
    };
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    if drained {
        tracing::info!("the drain is done");
        monitor.drained.cancel();
        monitor.drain_watchers.close();
        // One that is stopped, or whose terminal is, must not keep the process.
        let _ = tokio::time::timeout(Duration::from_secs(2), monitor.drain_watchers.wait()).await;
    } else {
        tracing::info!("stopping: finishing the open files");
        tokio::select! {
            () = pipeline.shut_down() => {}
            _ = interrupt.recv() => tracing::warn!("stopping at once. The next start finishes the files"),
        }
    }
    pipeline.reply_marks.close();
    tracing::info!("stopped");
    Ok(())
}

/// Returns when a drain has ended.
async fn serve(
    monitor: &Monitor,
    options: &Options,
    mut running: Agent,
    mut watcher: Watcher,
    flume_backlogs: &FlumeBacklogs,
) {
    let pipeline = &monitor.pipeline;
    // A drain first lets the sources read what their files hold. It then stops the intake.
    let mut drain_asked = None;
    let mut draining = false;
    loop {
        tokio::select! {
            () = monitor.drain.cancelled(), if drain_asked.is_none() => drain_asked = Some(Instant::now()),
            () = tokio::time::sleep(Duration::from_millis(if drain_asked.is_some() { 20 } else { 1000 })) => {
                if pipeline.tidy().await && draining {
                    return;
                }
            }
            () = watcher.hangup() => {}
        }
        if !draining && drain_asked.is_some_and(|time| pipeline.has_read_files_until(time)) {
            tracing::info!("draining: no more events are taken, and Millpond exits when all are delivered");
            flume_backlogs.look().await;
            pipeline.drain().await;
            draining = true;
        }
        if drain_asked.is_none() && running.sinks.iter().any(|sink| matches!(sink.output, Output::Avro(_))) {
            monitor.count_faults_for_collectors();
        }
        let Some(files) = watcher.change() else { continue };
        let result = async {
            let files = files?;
            let new = load(&files, Some(&monitor.agent), &options.context)?;
            reload(pipeline, &new, &files, draining).await?;
            let changes: Vec<_> = plan::changes(&running, &new).iter().map(ToString::to_string).collect();
            tracing::info!(changed = running != new, changes = changes.join(", "), "the configuration is reloaded");
            flume_backlogs.reconfigure(new.flume_dirs.clone());
            running = new;
            anyhow::Ok(())
        };
        let result = result.await;
        let mut reloads = monitor.reloads.lock();
        reloads.applied += u64::from(result.is_ok());
        reloads.refused += u64::from(result.is_err());
        reloads.error = result.err().map(|error| format!("{error:#}"));
        if let Some(error) = &reloads.error {
            tracing::error!("the old configuration stays: {error}");
        }
    }
}

async fn reload(pipeline: &Pipeline, new: &Agent, files: &[config::File], draining: bool) -> Result<()> {
    if draining {
        // A corrected sink may be what the drain waits for.
        pipeline.apply_sinks(new).await;
        pipeline.drain().await;
        return Ok(());
    }
    // A source that works must not give way to one that cannot listen.
    let running = pipeline.sources();
    for (settings, endpoint) in
        new.sources.iter().flat_map(|source| std::iter::repeat(&source.settings).zip(source.settings.endpoints()))
    {
        let mut alike = running.iter().filter(|source| source.settings.is_udp() == settings.is_udp());
        let is_ours = alike.any(|source| source.settings.endpoints().iter().any(|own| own.port == endpoint.port));
        let free = Endpoint { port: if is_ours { 0 } else { endpoint.port }, ..endpoint.clone() };
        let trial = if settings.is_udp() { bind_udp(&free).await.map(drop) } else { listen_on(&free).await.map(drop) };
        trial.with_context(|| {
            format!("cannot listen on {endpoint}. Free it and send SIGHUP, or change bind and port")
        })?;
    }
    for source in pipeline.apply_intake(new, identity::owner(new, files)).await? {
        source.start().await;
    }
    pipeline.apply_sinks(new).await;
    Ok(())
}

fn load(files: &[config::File], name: Option<&str>, context: &Context) -> Result<Agent> {
    let loaded: Loaded = config::load(files, name, context, chrono::Utc::now().timestamp_millis());
    for finding in &loaded.findings {
        let text = format!(
            "{}: {}. {}",
            finding.place(),
            finding.message,
            finding.remedy.split_whitespace().collect::<Vec<_>>().join(" ")
        );
        match finding.severity {
            Severity::Error => tracing::error!(target: "millpond::findings", "{text}"),
            Severity::Warning => tracing::warn!(target: "millpond::findings", "{text}"),
        }
    }
    let Some(first) = loaded.findings.iter().find(|finding| finding.severity == Severity::Error) else {
        return Ok(loaded.agent);
    };
    let options: Vec<_> = files.iter().map(|file| format!("-f {}", file.name)).collect();
    Err(anyhow!(
        "the configuration has {} error(s), the first at {}: {}. `millpond check {}` shows each at its line",
        loaded.errors(),
        first.place(),
        first.message,
        options.join(" ")
    ))
}
