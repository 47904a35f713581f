//! `millpond import`.

use anyhow::{Context, Result, ensure};

use super::launch::Configuration;
use crate::base::env::Env;
use crate::base::limits::Sizes;
use crate::java::flume_log::Files;
use crate::journal::{Settings, import};
use crate::tools::import::{Job, SUFFIX};
use crate::tools::output::say;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    configuration: Configuration,
    /// Do it. Without this, only the plan is printed
    #[arg(long)]
    apply: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let (agent, _) = args.configuration.runnable()?;
    crate::base::log::start(Default::default(), tracing::level_filters::LevelFilter::WARN);
    let env = Env::real(Sizes::for_descriptors(0));
    let runtime = super::shared::runtime()?;
    let _inside = runtime.enter();
    ensure!(
        !agent.flume_dirs.is_empty(),
        "agent {} has no file channel, so Flume has left nothing on disk",
        agent.name
    );
    // All locks come first, so that a running Flume stops the command before it has changed anything.
    let open = |settings: &Settings| {
        let files = agent.flume_dirs.get(&settings.name).map(|dirs| Files::open(dirs, args.apply)).transpose();
        files.with_context(|| format!("channel {}", settings.name))
    };
    let all = agent.channels.iter().map(open).collect::<Result<Vec<_>>>()?;
    let mut has_work = false;
    for (settings, files) in agent.channels.iter().zip(all).filter_map(|(settings, files)| Some((settings, files?))) {
        let name = &settings.name;
        let job = Job { env: &env, runtime, settings, files };
        if job.files.logs.is_empty() && import::committed(&*env.disk, &settings.dir)?.is_none() {
            let dirs: Vec<_> = agent.flume_dirs[name].data.iter().map(|dir| dir.display().to_string()).collect();
            say(format!(
                "channel {name}: there is nothing to import, as Flume has no channel files in {}",
                dirs.join(", ")
            ))?;
            continue;
        }
        has_work = true;
        if args.apply { job.apply() } else { job.plan() }.with_context(|| format!("channel {name}"))?;
    }
    Ok(match (has_work, args.apply) {
        (false, _) => Ok(()),
        (true, false) => say("This is the plan, and nothing has changed. Add --apply to do it."),
        (true, true) => say(format!(
            "Start the collector with the same file. Flume's files now end in {SUFFIX}: delete them once the events have arrived."
        )),
    }?)
}
