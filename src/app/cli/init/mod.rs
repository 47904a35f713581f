//! `millpond init`.

mod places;
mod text;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};

use super::launch::{Configuration, Launch, StateDir};
use crate::app::config::{self, File};
use places::{Destination, Source};
use text::{Format, Plan};

#[derive(clap::Args)]
pub struct Args {
    /// Where events come from: avro://HOST:PORT, http://HOST:PORT or syslog://HOST:PORT to listen there,
    /// kafka://BROKER:PORT/TOPIC, logs:/DIR/*.log or spool:/DIR
    #[arg(long, value_name = "SOURCE", default_value = "avro://0.0.0.0:4141")]
    from: String,
    /// Where events go: a directory that is local, hdfs:// or s3a://; or collectors, as avro://HOST:PORT,HOST:PORT
    #[arg(long, value_name = "DESTINATION")]
    to: String,
    /// The type of the files [default: parquet with --columns, otherwise text]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// The columns of Parquet files, as in Hive: 'id bigint, page string'
    #[arg(long, value_name = "COLUMNS")]
    columns: Option<String>,
    /// The field of each JSON event that holds its time. Without it, an event keeps its timestamp header, or gets the
    /// time at which it arrives
    #[arg(long, value_name = "FIELD")]
    time_field: Option<String>,
    /// The zone of the directories' hours, and of event times that have no offset, such as Asia/Tokyo [default: UTC
    /// for directories, and the machine's zone for event times]
    #[arg(long, value_name = "ZONE")]
    time_zone: Option<String>,
    /// The Hive table that gets a partition for each complete hour. Parquet files take their columns from it
    #[arg(long, value_name = "DATABASE.TABLE")]
    table: Option<String>,
    /// The Hive metastore [default: the one in hive-site.xml]
    #[arg(long, value_name = "thrift://HOST:PORT", requires = "table")]
    metastore: Option<String>,
    #[command(flatten)]
    launch: Launch,
}

/// The configuration is printed even if this machine cannot run it, as it may be meant for another.
pub fn run(args: Args) -> Result<ExitCode> {
    let text = plan(&args)?.text();
    io::stdout().write_all(text.as_bytes())?;

    let configuration =
        Configuration { files: Vec::new(), name: None, state: StateDir { state_dir: None }, launch: args.launch };
    let file = File { name: "(the printed file)".to_owned(), bytes: text.into_bytes() };
    let loaded = config::load(&[file], None, &configuration.context()?, chrono::Utc::now().timestamp_millis());
    for finding in &loaded.findings {
        writeln!(io::stderr(), "{finding}")?;
    }
    Ok(if loaded.errors() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn plan(args: &Args) -> Result<Plan> {
    let working_dir = std::env::current_dir()?;
    let source = Source::parse(&args.from, &working_dir)?;
    let destination = Destination::parse(&args.to, &working_dir)?;
    let has_options_for_files = args.format.is_some() || args.columns.is_some() || args.table.is_some();
    if matches!(destination, Destination::Collectors(_)) && has_options_for_files {
        bail!("a sender writes no files. Give --format, --columns and --table when you set its collector up");
    }
    ensure!(
        args.table.is_none() || args.format.is_some() || args.columns.is_some(),
        "--table needs --format, with the type of the table's files"
    );
    let format = args.format.unwrap_or(if args.columns.is_some() { Format::Parquet } else { Format::Text });
    if format == Format::Parquet {
        ensure!(
            args.columns.is_some() || args.table.is_some(),
            "Parquet needs --columns or --table. `millpond schema` prints the columns of some sample lines"
        );
    } else {
        ensure!(args.columns.is_none(), "only Parquet files have columns. Remove --columns, or --format");
    }
    Ok(Plan {
        source,
        destination,
        format,
        columns: args.columns.clone(),
        time_field: args.time_field.clone(),
        time_zone: args.time_zone.clone(),
        table: args.table.clone(),
        metastore: args.metastore.clone(),
    })
}
