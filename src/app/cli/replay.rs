//! `millpond replay`.

use anyhow::{Result, ensure};
use tracing_subscriber::filter::LevelFilter;

use super::launch::Configuration;
use crate::app::replay::{Options, replay};
use crate::base::log;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    configuration: Configuration,
    /// The start of the first period, such as 2024-03-05T07:00:00Z. Without an offset, it is in the sink's time zone
    #[arg(long, value_name = "TIME")]
    from: String,
    /// The end of the last period
    #[arg(long, value_name = "TIME")]
    to: String,
    /// How long before --from to start reading. A record may be older than the time of its event
    #[arg(long, value_name = "AGE", default_value = "1h", value_parser = super::recover::age_ms)]
    margin: i64,
    /// Write only the path of this sink again [default: each path with markers that Kafka feeds]
    #[arg(long, value_name = "NAME")]
    sink: Option<String>,
    /// Continue even if the new files may lack events: Kafka has removed records, other sources have written
    /// these directories, or fewer events would be there
    #[arg(long)]
    accept_loss: bool,
    /// Do it. Without this, only the plan is printed
    #[arg(long)]
    apply: bool,
}

pub fn run(args: &Args) -> Result<()> {
    crate::base::process::share_one_arena();
    let (loaded, context) = args.configuration.load()?;
    ensure!(loaded.errors() == 0, "the configuration has errors. `millpond check` shows them");
    log::start(log::Format::Text, LevelFilter::ERROR);
    let options = Options {
        from: &args.from,
        to: &args.to,
        margin_ms: args.margin,
        sink: args.sink.as_deref(),
        accepts_loss: args.accept_loss,
        applies: args.apply,
    };
    replay(super::shared::runtime()?, &loaded.agent, &context, &options)
}
