//! `millpond verify`.

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::files::Access;
use crate::base::path::{is_hidden, split_path};
use crate::tools::output::{say, say_json};
use crate::tools::verify::{Verdict, verify};

#[derive(clap::Args)]
pub struct Args {
    /// Directories, local, hdfs:// or s3a://. Every manifest below them is checked
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<String>,
    /// The name in partition.manifest
    #[arg(long, value_name = "NAME", default_value = "_manifest.json")]
    manifest: String,
    /// Also read the files, and count their events
    #[arg(long)]
    deep: bool,
    /// Print one line of JSON for each directory
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    access: Access,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut checked = 0;
    let mut differing = 0;
    for root in args.access.open(&args.paths)? {
        root.walk(
            |name| !is_hidden(name) || name == args.manifest,
            |file| {
                let (directory, name) = split_path(&file.path);
                if name == args.manifest {
                    let verdict = verify(&root, directory, &args.manifest, args.deep)
                        .with_context(|| root.address.url(directory))?;
                    checked += 1;
                    differing += usize::from(!verdict.ok);
                    print(&verdict, args.json)?;
                }
                Ok(())
            },
        )?;
    }
    ensure!(
        checked > 0,
        "there is no {} there. The periods may not be complete yet, which `millpond partitions` shows. If your manifests have another name, add --manifest NAME",
        args.manifest
    );
    if !args.json {
        say(format!("{checked} manifest(s) checked, and {differing} differ."))?;
    }
    Ok(if differing == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn print(verdict: &Verdict, json: bool) -> std::io::Result<()> {
    if json {
        return say_json(verdict);
    }
    let mut notes = String::new();
    if verdict.uncounted_files > 0 {
        notes += &format!(", and {} file(s) that are not counted", verdict.uncounted_files);
    }
    if verdict.gone_files > 0 {
        notes += &format!("; {} file(s) have gone", verdict.gone_files);
    }
    if verdict.rejected_events > 0 {
        notes += &format!("; {} event(s) are rejected", verdict.rejected_events);
    }
    match verdict.events.filter(|_| verdict.ok) {
        Some(events) => say(format!("ok {}: {events} events{notes}", verdict.directory)),
        None => say(format!("DIFFERS {}", verdict.directory)),
    }?;
    verdict.differences.iter().try_for_each(|difference| say(format!("  {difference}")))
}
