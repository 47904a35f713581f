//! `millpond send`.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::runtime::Runtime;

use super::control::name_and_value;
use super::input::{each_line, each_reject, open};
use super::launch::Launch;
use super::send_target::{self, read_properties};
use crate::base::event::{BatchBuilder, JsonEvent};
use crate::base::limits::MIB;
use crate::net::rpc::client::{Connection, Dialer, RealDialer};

const BATCH_BYTES: usize = 2 * MIB;
const SENT_SUFFIX: &str = ".COMPLETED";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: send_target::Flags,
    /// Send the lines of this file [default: standard input]
    #[arg(short = 'F', long, value_name = "FILE", group = "input")]
    filename: Option<PathBuf>,
    /// Send each file of this directory, and then add .COMPLETED to its name
    #[arg(long, value_name = "DIR", group = "input")]
    dirname: Option<PathBuf>,
    /// Send the events of a reject file as new ones, through all interceptors and to all channels. `millpond rejects --retry`
    /// is safer, as it starts at the step that rejected them
    #[arg(long, value_name = "FILE", group = "input")]
    rejects: Option<PathBuf>,
    /// Add a header to each event, or override it
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    header: Vec<(String, String)>,
    /// The same, from a properties file
    #[arg(short = 'R', long = "headerFile", value_name = "FILE")]
    header_file: Option<PathBuf>,
    /// For how many seconds a refused batch is offered again
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    patience: u32,
    #[command(flatten)]
    _for_flume_ng: Launch,
}

struct Sender {
    runtime: &'static Runtime,
    client: Box<dyn Connection>,
    headers: BTreeMap<String, String>,
    batch: BatchBuilder,
    batch_size: u32,
    patience: Duration,
    progress: ProgressBar,
}

pub fn run(args: Args) -> Result<()> {
    let (target, batch_size) = args.target.target()?;
    let mut headers = args.header_file.as_deref().map(read_properties).transpose()?.unwrap_or_default();
    headers.extend(args.header);
    let runtime = super::shared::runtime()?;
    let client = runtime.block_on(RealDialer.connect(&target));
    let client = client.with_context(|| {
        format!(
            "cannot connect to {}:{}. Is the collector running there? Name another with -H and -p",
            target.host, target.port
        )
    })?;
    let progress = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{spinner} {human_pos} events sent in {elapsed} {msg}")?);
    let mut sender = Sender {
        runtime,
        client,
        headers,
        batch: BatchBuilder::default(),
        batch_size,
        patience: Duration::from_secs(args.patience.into()),
        progress,
    };
    let result = match (&args.rejects, &args.dirname, &args.filename) {
        (Some(path), ..) => sender.rejects(path),
        (_, Some(dir), _) => sender.directory(dir),
        (.., Some(path)) => open(path).and_then(|file| sender.lines(file)),
        _ => {
            if io::stdin().is_terminal() {
                sender.progress.set_draw_target(indicatif::ProgressDrawTarget::hidden());
                writeln!(io::stderr(), "Type one event on each line, and end with Ctrl-D.")?;
            }
            sender.lines(io::stdin().lock())
        }
    };
    sender.progress.finish_and_clear();
    let sent = sender.progress.position();
    result.with_context(|| format!("stopped after {sent} events were accepted"))?;
    writeln!(io::stderr(), "{sent} event(s) sent to {}:{}", target.host, target.port)?;
    if args.rejects.is_some() {
        writeln!(io::stderr(), "They may be rejected again. `millpond rejects` there shows those that are.")?;
    }
    Ok(())
}

impl Sender {
    fn lines(&mut self, input: impl Read) -> Result<()> {
        let headers: Vec<_> = self.headers.clone().into_iter().collect();
        each_line(input, |line, more| self.push(&headers, line, more))
    }

    fn directory(&mut self, dir: &Path) -> Result<()> {
        let entries = std::fs::read_dir(dir).with_context(|| format!("cannot read {}", dir.display()))?;
        let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        paths.retain(|path| {
            path.is_file()
                && path
                    .file_name()
                    .map(|name| name.to_string_lossy())
                    .is_some_and(|name| !name.starts_with('.') && !name.ends_with(SENT_SUFFIX))
        });
        paths.sort();
        paths.into_iter().try_for_each(|path| {
            let mut done = path.clone().into_os_string();
            done.push(SENT_SUFFIX);
            ensure!(
                !Path::new(&done).exists(),
                "{} exists, so that name was sent before. Rename the file",
                done.display()
            );
            self.lines(open(&path)?)?;
            std::fs::rename(&path, done).with_context(|| format!("{} is sent, but cannot be renamed", path.display()))
        })
    }

    fn rejects(&mut self, path: &Path) -> Result<()> {
        // What is rejected again is appended to the same file, and must not be read.
        let len = open(path)?.metadata().map(|file| if file.is_file() { Some(file.len()) } else { None })?;
        let each_event = |visit: &mut dyn FnMut(JsonEvent) -> Result<()>| {
            each_reject(path, open(path)?.take(len.unwrap_or(u64::MAX)), |_, event| visit(event))
        };
        if len.is_some() {
            // A bad line halfway would leave the operator to work out what has been sent.
            each_event(&mut |event| Ok(event.body().map(drop)?))?;
        }
        each_event(&mut |mut event| {
            event.headers.extend(self.headers.clone());
            self.push(&event.headers.iter().collect::<Vec<_>>(), &event.body()?, true)
        })?;
        self.flush()
    }

    fn push(&mut self, headers: &[(impl AsRef<[u8]>, impl AsRef<[u8]>)], body: &[u8], more: bool) -> Result<()> {
        self.batch.push(headers, body);
        if more && self.batch.count < self.batch_size && self.batch.bytes.len() < BATCH_BYTES {
            Ok(())
        } else {
            self.flush()
        }
    }

    fn flush(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.batch).finish();
        let started = Instant::now();
        let in_doubt = || format!("the next {} may or may not have arrived", batch.count);
        while batch.count > 0
            && !self.runtime.block_on(self.client.append(&batch, None)).with_context(in_doubt)?.is_taken
        {
            ensure!(
                started.elapsed() < self.patience,
                "the collector refuses the next batch. Its log, or `millpond status` there, says why"
            );
            self.progress.set_message("(the collector is full; waiting)");
            std::thread::sleep(Duration::from_millis(500));
        }
        self.progress.set_message("");
        self.progress.inc(batch.count.into());
        Ok(())
    }
}
