//! `millpond recover`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use super::files::{Access, Place};
use super::say;
use crate::bucket::without_journal_id;
use crate::journal::JournalId;
use crate::store::{Kind, Stat, is_hidden, join_path, split_path};
use crate::template::STATE_DIR;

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
    /// Declare this journal lost, and finish its files too, at any age
    #[arg(long, value_name = "ID", value_parser = |text: &str| u32::from_str_radix(text, 16).map(JournalId))]
    journal: Vec<JournalId>,
    #[command(flatten)]
    access: Access,
}

fn age_ms(text: &str) -> Result<i64, &'static str> {
    let units = [("s", 1), ("m", 60), ("h", 3600), ("d", 86_400), ("", 1)];
    let seconds = units
        .into_iter()
        .find_map(|(unit, factor)| Some(i64::from(text.strip_suffix(unit)?.parse::<u32>().ok()?) * factor));
    seconds.map(|seconds| seconds * 1000).ok_or("write a whole number and one of s, m, h and d")
}

#[derive(Debug, PartialEq)]
enum Plan {
    Finish(String),
    /// A probe or an unfinished copy of a lost journal.
    Delete,
    Leave(String),
}

impl Args {
    /// The folders in the in-use prefix, and the rest of it.
    fn prefix(&self) -> (&str, &str) {
        let prefix = self.in_use_prefix.as_deref().unwrap_or_default();
        prefix.rsplit_once('/').unwrap_or(("", prefix))
    }

    /// Where a file in `directory` belongs once it is finished. `None` if files there are not in use.
    fn home<'a>(&self, directory: &'a str) -> Option<&'a str> {
        let folder = self.prefix().0;
        if folder.is_empty() {
            return Some(directory);
        }
        // The folder of late events has a dot before its name.
        let home = directory.strip_suffix(folder)?;
        Some(home.strip_suffix('.').unwrap_or(home)).filter(|home| home.ends_with('/'))
    }

    /// `None` if the file is not in use, or no collector's.
    fn plan(&self, name: &str, age_ms: i64) -> Option<Plan> {
        let (journal, name) = without_journal_id(name).map_or((None, name.to_owned()), |(id, name)| (Some(id), name));
        let has_counter = name.split(|letter: char| !letter.is_ascii_digit()).any(|digits| digits.len() >= 13);
        let (scratch, (folder, prefix)) = (name.starts_with(".millpond-"), self.prefix());
        // Files of late events have a dot before their name.
        let late = journal.is_some() && folder.is_empty() && !is_hidden(prefix);
        let plain = name.strip_prefix('.').filter(|_| late).unwrap_or(&name).strip_prefix(prefix);
        let plain = plain.and_then(|name| name.strip_suffix(&self.in_use_suffix)).filter(|_| has_counter && !scratch);
        Some(match (journal, plain) {
            (_, None) if !scratch || journal.is_none() => return None,
            (Some(id), _) if !self.journal.contains(&id) => {
                Plan::Leave(format!("its collector will finish it. If that has lost its journal, add --journal {id}"))
            }
            (None, _) if age_ms < self.older_than => {
                Plan::Leave(format!("it changed {} s ago; see --older-than", age_ms / 1000))
            }
            (_, Some(name)) if is_hidden(name) && self.in_use_prefix.is_none() => Plan::Leave(
                "it would stay hidden from readers. Give the sink's hdfs.inUsePrefix with --in-use-prefix".to_owned(),
            ),
            _ => plain.map_or(Plan::Delete, |name| Plan::Finish(name.to_owned())),
        })
    }
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(
        args.in_use_prefix.as_ref().is_some_and(|prefix| !prefix.is_empty()) || !args.in_use_suffix.is_empty(),
        "without an in-use prefix or suffix, no name tells that a file is in use"
    );
    let (now_ms, mut found, mut left, mut failed) = (chrono::Utc::now().timestamp_millis(), 0, 0, 0);
    for place in args.access.open(&args.paths)? {
        // Jobs keep their own unfinished files in the last two.
        let wanted = |name: &str| name != STATE_DIR && name != "_temporary" && !name.starts_with(".hive-staging");
        place.walk(wanted, |file| {
            let (directory, name) = split_path(&file.path);
            let Some((home, mut plan)) = args.home(directory).zip(args.plan(name, (now_ms - file.modified_ms).max(0)))
            else {
                return Ok(());
            };
            let mut outcome = Ok(String::new());
            if args.apply && matches!(plan, Plan::Finish(_)) {
                match take_over(&place, &file.path) {
                    Ok(true) => {}
                    Ok(false) => plan = Plan::Leave("its writer is alive, or died less than a minute ago".to_owned()),
                    Err(error) => outcome = Err(error),
                }
            }
            *if matches!(plan, Plan::Leave(_)) { &mut left } else { &mut found } += 1;
            let outcome = outcome.and_then(|_| match plan {
                Plan::Leave(why) => Ok(format!("left alone: {why}")),
                Plan::Delete if !args.apply => Ok("would be deleted; it is a lost collector's scratch file".to_owned()),
                Plan::Finish(name) if !args.apply => Ok(format!(
                    "would be closed, cut after its last whole record and renamed to {name}, unless its writer is alive"
                )),
                Plan::Delete => {
                    Ok(place.runtime.block_on(place.store.delete(&file.path)).map(|()| "deleted".to_owned())?)
                }
                Plan::Finish(name) => finish(&place, &file.path, home, &name, args.no_cut),
            });
            failed += usize::from(outcome.is_err());
            Ok(say(format!(
                "{}: {}",
                place.address.url(&file.path),
                outcome.unwrap_or_else(|error| format!("FAILED: {error:#}"))
            ))?)
        })?;
    }
    ensure!(
        failed == 0,
        "{failed} of {found} files could not be recovered. Nothing of them is lost, and it is safe to run this again"
    );
    Ok(say(match (found, left, args.apply) {
        (0, 0, _) => "There is nothing to recover.".to_owned(),
        (0, ..) => format!("Nothing has changed, and {left} file(s) stay in use for the reasons above."),
        (.., false) => format!("This is the plan for {found} file(s), and nothing has changed. Add --apply to do it."),
        (_, 0, true) => format!("{found} file(s) are recovered."),
        _ => format!("{found} file(s) are recovered, and {left} stay in use for the reasons above."),
    })?)
}

/// Closes the file. False if its writer is alive.
fn take_over(place: &Place, path: &str) -> Result<bool> {
    if place.address.cluster.is_none() && is_open_here(path) {
        return Ok(false);
    }
    // Unlike a lease recovery, an append is refused while the writer lives.
    match place.runtime.block_on(place.store.append(path)) {
        Ok(mut writer) => drop(place.runtime.block_on(writer.close())),
        Err(error) if error.kind == Kind::Leased => return Ok(false),
        Err(error) if error.kind == Kind::File => {}
        Err(error) => bail!(error),
    }
    place.runtime.block_on(place.store.take_lease(path))?;
    Ok(true)
}

/// Flume takes no lock on a local file, so only its descriptor shows that it is alive.
fn is_open_here(path: &str) -> bool {
    let entries = |dir: PathBuf| std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut descriptors = entries("/proc".into()).flat_map(|process| entries(process.join("fd")));
    std::fs::canonicalize(path)
        .is_ok_and(|path| descriptors.any(|link| link.read_link().is_ok_and(|target| target == path)))
}

fn finish(place: &Place, path: &str, directory: &str, name: &str, no_cut: bool) -> Result<String> {
    let (store, runtime) = (&*place.store, place.runtime);
    let Some(Stat { len, .. }) = runtime.block_on(store.stat(path))? else { bail!("someone else has moved it") };
    let (mut whole_len, mut trailer, mut remark) = (len, &[][..], String::new());
    if !no_cut {
        let reading = place.read(path, &mut |_| Ok(()))?;
        if let Some(error) = reading.stopped.filter(|_| reading.read_len < len) {
            bail!(
                "it is closed now, but damaged after byte {} of {len}, which is more than a torn end: {error}. --no-cut renames it as it is",
                reading.whole_len
            );
        }
        (whole_len, trailer) = (reading.whole_len, reading.trailer);
    }
    runtime.block_on(async {
        if whole_len < len {
            // Only the content tells the format, and a damaged length looks like a torn end. So no byte is destroyed.
            let torn = join_path(directory, &format!(".millpond-torn.{name}"));
            store.delete(&torn).await?;
            store.copy(path, whole_len..len, &[], store.create(&torn).await?).await?;
            remark = format!("; its torn end of {} bytes is kept in {}", len - whole_len, split_path(&torn).1);
        }
        if whole_len == 0 {
            store.delete(path).await?;
            return Ok(format!("deleted, as it held no whole record{remark}"));
        }
        if !trailer.is_empty() || whole_len < len && !store.truncate(path, whole_len).await? {
            let copy = join_path(directory, &format!(".millpond-recover-{:08x}", crc32fast::hash(path.as_bytes())));
            store.delete(&copy).await?;
            store.copy(path, 0..whole_len, trailer, store.create(&copy).await?).await?;
            store.rename(&copy, path, true).await?;
        }
        for name in (0..1000).map(|step| advanced(name, step)) {
            match store.rename(path, &join_path(directory, &name), false).await {
                Err(error) if error.kind == Kind::Exists => {}
                result => return Ok(result.map(|()| format!("renamed to {name}{remark}"))?),
            }
        }
        bail!("its final name and the next thousand are taken")
    })
}

/// The name with its counter raised.
fn advanced(name: &str, step: u64) -> String {
    let mut parts: Vec<_> = name.split('.').map(str::to_owned).collect();
    match parts.iter_mut().rev().find_map(|part| Some((part.parse::<u64>().ok()?, part))) {
        _ if step == 0 => {}
        Some((counter, part)) => *part = counter.saturating_add(step).to_string(),
        None => parts[0] += &format!("-{step}"),
    }
    parts.join(".")
}
