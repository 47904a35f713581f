//! `millpond agent`.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tracing_subscriber::filter::LevelFilter;

use super::check;
use super::launch::{Configuration, StrayWords};
use crate::app::agent::{self, Options, Origin};
use crate::base::{log, process};

/// System properties that Millpond acts on, by their start.
const HONOURED: [&str; 12] = [
    crate::app::config::JAAS_FILE,
    "flume.monitoring.",
    "flume.root.logger",
    "flume.ssl.",
    "javax.net.ssl.",
    "propertiesImplementation",
    "user.timezone",
    "java.net.preferIPv4Stack",
    "user.home",
    "java.security.krb5.conf",
    "HADOOP_USER_NAME",
    "flume.called.from.service",
];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    configuration: Configuration,
    #[command(flatten)]
    stray: StrayWords,
    /// Serve metrics and health checks on HOST:PORT, or on a PORT of all interfaces
    #[arg(long, value_name = "ADDR", value_parser = host_and_port)]
    monitor: Option<(String, u16)>,
    /// Reload the file only on SIGHUP
    #[arg(long)]
    no_reload_conf: bool,
    /// How often to check the file for changes
    #[arg(short = 'i', long, value_name = "SECONDS", default_value_t = 2)]
    poll_interval: u32,
    /// A directory on a tmpfs, where the agent notes which batches it has answered. It must outlive the process [default: /dev/shm]
    #[arg(long, value_name = "DIR", env = "MILLPOND_RUNTIME_DIR")]
    runtime_dir: Option<std::path::PathBuf>,
    /// The format of the log, which goes to standard error
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t, env = "MILLPOND_LOG_FORMAT")]
    log_format: log::Format,
    /// error, warn, info or debug [default: info]
    #[arg(long, value_name = "LEVEL", env = "MILLPOND_LOG_LEVEL")]
    log_level: Option<LevelFilter>,
    /// Only check the configuration
    #[arg(short = 'd', long)]
    dryrun: bool,
    #[arg(short = 'z', long = "zkConnString", aliases = ["zkBasePath", "conf-uri", "conf-provider"], short_aliases = ['p', 'u'], hide = true)]
    remote: Option<String>,
    #[arg(short = 'b', long, hide = true)]
    backup_directory: Option<String>,
}

fn host_and_port(text: &str) -> Result<(String, u16), String> {
    let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
    Ok((
        if host.is_empty() { "0.0.0.0" } else { host }.to_owned(),
        port.parse().map_err(|_| "write HOST:PORT or PORT")?,
    ))
}

pub fn run(args: Args) -> Result<ExitCode> {
    ensure!(
        args.remote.is_none(),
        "Millpond reads its configuration from files, not from ZooKeeper or a URI. Save it to a file, and give -f FILE"
    );
    let as_flume =
        std::env::args_os().next().is_some_and(|program| std::path::Path::new(&program).ends_with("flume-ng"));
    ensure!(!as_flume || !args.configuration.files.is_empty(), "name the configuration file with -f FILE");
    if args.dryrun {
        return check::run(check::Args {
            configuration: args.configuration,
            stray: args.stray,
            json: false,
            connect: false,
        });
    }
    let stray_words = args.stray.warning(&args.configuration)?;
    // This must come before flume-env.sh is run, as glibc never sees the variables that it sets.
    process::share_one_arena();
    let context = args.configuration.context()?;
    let java_level =
        context.properties.get("flume.root.logger").and_then(|logger| logger.split(',').next()?.parse().ok());
    log::start(args.log_format, args.log_level.or(java_level).unwrap_or(LevelFilter::INFO));
    for warning in stray_words.iter() {
        tracing::warn!("{warning}");
    }
    let unused: Vec<_> =
        context.properties.keys().filter(|key| !HONOURED.iter().any(|start| key.starts_with(start))).cloned().collect();
    if !unused.is_empty() {
        tracing::warn!("these -D options have no effect here, except through ${{sys:NAME}}: {}", unused.join(" "));
    }
    let result = args.monitor.map_or_else(|| flume_monitor(&context.properties), |address| Ok(Some(address))).and_then(
        |monitor| {
            let poll = (!args.no_reload_conf).then(|| Duration::from_secs(args.poll_interval.into()));
            let options = Options {
                origin: Origin(args.configuration.files),
                name: args.configuration.name,
                context,
                monitor,
                poll,
                runtime_dir: args.runtime_dir,
            };
            super::shared::runtime()?.block_on(agent::run(options))
        },
    );
    Ok(result.inspect_err(|error| tracing::error!("{error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}

fn flume_monitor(properties: &BTreeMap<String, String>) -> Result<Option<(String, u16)>> {
    match properties.get("flume.monitoring.type") {
        Some(kind) if kind.eq_ignore_ascii_case("http") || kind.ends_with(".HTTPMetricsServer") => {
            let port = properties.get("flume.monitoring.port").map_or(Ok(41414), |port| port.trim().parse());
            Ok(Some(("0.0.0.0".to_owned(), port.context("-Dflume.monitoring.port is no port number")?)))
        }
        Some(kind) => {
            tracing::warn!(
                "there is no monitoring of type {kind}. Use --monitor PORT, which serves Prometheus and Flume's JSON"
            );
            Ok(None)
        }
        None => Ok(None),
    }
}
