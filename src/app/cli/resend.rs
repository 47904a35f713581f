//! `millpond resend`.

use anyhow::{Context, Result};

use super::control::Which;
use crate::app::monitor::request::Request;
use crate::tools::output::say;

pub fn run(which: &Which) -> Result<()> {
    let events: u64 =
        which.one()?.ask(&Request::Resend)?.next().context("the sender has ended before its answer")??;
    Ok(match events {
        0 => say("No batch is in doubt."),
        _ => say(format!(
            "{events} events go to any collector now. They are stored twice if their first collector had taken them."
        )),
    }?)
}
