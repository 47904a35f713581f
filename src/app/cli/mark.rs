//! `millpond mark`.

use anyhow::Result;

use super::launch::Configuration;
use super::shared::Target;
use crate::store::RealStores;
use crate::tools::mark::{Options, mark};

#[derive(clap::Args)]
pub struct Args {
    /// A directory of a sink's path, or one above such directories
    path: String,
    #[command(flatten)]
    configuration: Configuration,
    /// Also mark directories that have a marker already. Files without a count are counted, and partition.command runs again
    #[arg(long)]
    again: bool,
    /// Mark directories although they have more rejects than partition.maxRejects allows
    #[arg(long)]
    accept_rejects: bool,
    /// Let partition.keep delete these directories when they are old. Those that have a marker are not marked again
    #[arg(long)]
    adopt: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let (loaded, context) = args.configuration.load()?;
    let Target { sinks, root } = Target::of(&args.path, &loaded, &context)?;
    let options = Options { again: args.again, accept_rejects: args.accept_rejects, adopt: args.adopt };
    mark(super::shared::runtime()?, &RealStores::new(context.hadoop), sinks, &root, options)
}
