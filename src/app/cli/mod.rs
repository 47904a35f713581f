//! The command line.

mod agent;
mod cat;
mod check;
mod collectors;
mod connect;
mod control;
mod drain;
mod files;
mod import;
mod init;
mod input;
mod launch;
mod mark;
mod merge;
mod partitions;
mod recover;
mod rejects;
mod replay;
mod resend;
mod retire;
mod schema;
mod send;
mod send_target;
mod shared;
mod status;
mod table;
mod topics;
mod trial;
mod verify;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

/// Millpond stores logs and other events as files in HDFS or S3. It replaces Apache Flume.
#[derive(Parser)]
#[command(name = "millpond", version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print a first configuration, with comments and safe settings
    Init(init::Args),
    /// Tell whether a configuration will run, and what it will do
    Check(check::Args),
    /// Show what would become of some sample lines, and write nothing
    Try(trial::Args),
    /// Run an agent: a collector or a sender
    #[command(alias = "node")]
    Agent(agent::Args),
    /// Send lines to a collector
    #[command(alias = "avro-client")]
    Send(send::Args),
    /// Show what the running agent is doing, and whether anything needs a person
    Status(status::Args),
    /// Print a sample of the events that pass the running agent
    Tail(control::TailArgs),
    /// Show the rejected events by reason, and retry or discard them
    Rejects(rejects::Args),
    /// Take no more events, deliver all that wait, and then stop the agent
    Drain(control::Which),
    /// Send a sender's unanswered batches to another collector. They may then be stored twice
    Resend(control::Which),
    /// List recent periods, and what each waits for
    Partitions(partitions::ListArgs),
    /// Compare each manifest with the files beside it
    Verify(verify::Args),
    /// Give past directories their manifest, marker and Hive partition by hand, and run partition.command
    Mark(mark::Args),
    /// Merge the small files of past directories into a few large ones
    Merge(merge::Args),
    /// Write past periods again from Kafka, with today's configuration
    Replay(replay::Args),
    /// Stop waiting for a collector or a sender that will not return
    Retire(retire::Args),
    /// Print the events in files that Millpond or Flume wrote
    Cat(cat::Args),
    /// Print a parquet.schema and a CREATE TABLE that fit some sample lines
    Schema(schema::Args),
    /// Take over the events that wait in the file channels of a stopped Flume
    Import(import::Args),
    /// Finish the files that Flume, or a collector that has lost its journal, left in use
    Recover(recover::Args),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory. `docker/package` uses this
    #[command(hide = true)]
    ManPages { directory: std::path::PathBuf },
    #[command(hide = true)]
    Version,
}

/// Runs the program with the arguments of this process. It must be called before any other thread is started.
pub fn main() -> ! {
    let arguments = std::env::args_os().filter(|argument| !is_for_the_jvm(argument)).map(with_two_dashes);
    let cli = Cli::try_parse_from(arguments).unwrap_or_else(|error| {
        // It repeats the arguments, and a URL among them may have keys.
        let text = error.to_string();
        let hidden = crate::base::secrets::hide_in_urls(&text);
        if error.use_stderr() && hidden != text {
            clap::Error::raw(error.kind(), hidden.trim_start_matches("error: "))
        } else {
            error
        }
        .exit()
    });
    let _ = crate::net::tls::provider().install_default();
    let result = run(cli.command);
    crate::base::log::flush();
    let code = match result {
        Ok(code) => code,
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
                && error.chain().count() == 1 =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            let _ = writeln!(io::stderr(), "millpond: {}", crate::base::log::printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    };
    crate::base::env::exit(if code == ExitCode::SUCCESS { 0 } else { 1 })
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Init(args) => return init::run(args),
        Command::Agent(args) => return agent::run(args),
        Command::Check(args) => return check::run(args),
        Command::Try(args) => trial::run(&args)?,
        Command::Import(args) => import::run(&args)?,
        Command::Send(args) => send::run(args)?,
        Command::Status(args) => return status::run(&args),
        Command::Rejects(args) => return rejects::run(&args),
        Command::Tail(args) => control::tail(&args)?,
        Command::Drain(which) => drain::run(&which)?,
        Command::Resend(which) => resend::run(&which)?,
        Command::Partitions(args) => partitions::list(args)?,
        Command::Verify(args) => return verify::run(&args),
        Command::Mark(args) => mark::run(&args)?,
        Command::Merge(args) => return merge::run(&args),
        Command::Replay(args) => replay::run(&args)?,
        Command::Retire(args) => retire::run(&args)?,
        Command::Cat(args) => cat::run(args)?,
        Command::Schema(args) => schema::run(&args)?,
        Command::Recover(args) => recover::run(&args)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "millpond", &mut script);
            io::stdout().write_all(&script)?;
        }
        Command::ManPages { directory } => clap_mangen::generate_to(Cli::command(), directory)?,
        Command::Version => writeln!(io::stdout(), "Millpond {}", env!("CARGO_PKG_VERSION"))?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Flume takes its long options with one dash too.
fn with_two_dashes(argument: OsString) -> OsString {
    const LONG: [&str; 10] = [
        "name",
        "conf",
        "conf-file",
        "no-reload-conf",
        "host",
        "port",
        "filename",
        "dirname",
        "headerFile",
        "rpcProps",
    ];
    match argument.to_str().and_then(|text| text.strip_prefix('-')) {
        Some(option) if LONG.contains(&option.split('=').next().unwrap_or(option)) => format!("--{option}").into(),
        _ => argument,
    }
}

fn is_for_the_jvm(argument: &OsString) -> bool {
    ["-X", "-javaagent", "-agentlib", "-agentpath"]
        .iter()
        .any(|start| argument.as_encoded_bytes().starts_with(start.as_bytes()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_arguments_are_consistent() {
        <super::Cli as clap::CommandFactory>::command().debug_assert();
    }
}
