//! `millpond recover`.

use anyhow::Result;

use super::files::Access;
use crate::journal::JournalId;
use crate::tools::recover::{Options, recover};

#[derive(clap::Args)]
pub struct Args {
    /// A directory to search, or one file; local or hdfs://
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<String>,
    /// Do it. Without this, only the plan is printed
    #[arg(long)]
    apply: bool,
    /// Leave files that changed within this time, such as 90s, 15m, 2h or 1d
    #[arg(long, value_name = "AGE", default_value = "1h", value_parser = age_ms)]
    older_than: i64,
    /// The sink's hdfs.inUsePrefix
    #[arg(long, value_name = "TEXT")]
    in_use_prefix: Option<String>,
    /// The sink's hdfs.inUseSuffix
    #[arg(long, value_name = "TEXT", default_value = ".tmp")]
    in_use_suffix: String,
    /// Only close and rename, as for a sink with appendNewline = false
    #[arg(long)]
    no_cut: bool,
    /// The id of a lost journal. Its files are finished too, however new they are
    #[arg(long, value_name = "ID", value_parser = |text: &str| u32::from_str_radix(text, 16).map(JournalId))]
    journal: Vec<JournalId>,
    #[command(flatten)]
    access: Access,
}

pub(super) fn age_ms(text: &str) -> Result<i64, &'static str> {
    let units = [("s", 1), ("m", 60), ("h", 3600), ("d", 86_400), ("", 1)];
    let seconds = units
        .into_iter()
        .find_map(|(unit, factor)| Some(i64::from(text.strip_suffix(unit)?.parse::<u32>().ok()?) * factor));
    seconds.map(|seconds| seconds * 1000).ok_or("write a whole number and one of s, m, h and d")
}

pub fn run(args: &Args) -> Result<()> {
    let options = Options {
        apply: args.apply,
        older_than_ms: args.older_than,
        in_use_prefix: args.in_use_prefix.clone(),
        in_use_suffix: args.in_use_suffix.clone(),
        no_cut: args.no_cut,
        lost_journals: args.journal.clone(),
    };
    recover(args.access.open(&args.paths)?, &options)
}
