//! `millpond merge`.

use std::process::ExitCode;

use anyhow::Result;

use super::launch::Configuration;
use super::shared::Target;
use crate::base::env::Env;
use crate::base::limits::Sizes;
use crate::store::RealStores;
use crate::tools::merge::merge;

#[derive(clap::Args)]
pub struct Args {
    /// A directory of a sink's path, or one above such directories
    path: String,
    #[command(flatten)]
    configuration: Configuration,
    /// Do it. Without this, only the plan is printed
    #[arg(long)]
    apply: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    crate::base::process::share_one_arena();
    let (loaded, context) = args.configuration.load()?;
    let Target { sinks, root } = Target::of(&args.path, &loaded, &context)?;
    let stores = RealStores::new(context.hadoop);
    let env = Env::real(Sizes::for_descriptors(crate::base::process::raise_descriptor_limit()));
    let is_done = super::shared::runtime()?.block_on(merge(&env, &stores, sinks, &root, args.apply))?;
    Ok(if is_done { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
