//! The part of `millpond check --connect` that calls the collector of each Avro sink, with a batch that has no events.

use serde::Serialize;

use crate::app::config::{Agent, Output};
use crate::base::event::Batch;
use crate::net::rpc::client::{self, Destination, Dialer, RealDialer};
use crate::net::rpc::notes::SenderNote;

#[derive(Serialize)]
pub struct CollectorCheck<'a> {
    sink: &'a str,
    address: String,
    is_millpond: bool,
    pub error: Option<String>,
}

impl std::fmt::Display for CollectorCheck<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { sink, address, .. } = self;
        match &self.error {
            Some(error) => write!(out, "error: sink {sink} cannot send to {address}: {error}"),
            None if self.is_millpond => {
                write!(out, "sink {sink} reaches a Millpond at {address}, which gets each event exactly once")
            }
            None => write!(
                out,
                "sink {sink} reaches Flume or an older Millpond at {address}, which gets each event at least once"
            ),
        }
    }
}

pub async fn check(agent: &Agent) -> Vec<CollectorCheck<'_>> {
    let checks = agent.sinks.iter().filter_map(|sink| {
        let Output::Avro(settings) = &sink.output else { return None };
        Some(async {
            let outcome = is_millpond(&settings.destination).await;
            CollectorCheck {
                sink: &sink.name,
                address: settings.destination.to_string(),
                is_millpond: matches!(outcome, Ok(true)),
                error: outcome.err().map(|error| error.to_string()),
            }
        })
    });
    futures::future::join_all(checks).await
}

async fn is_millpond(destination: &Destination) -> Result<bool, client::Error> {
    // No marker waits for a sender that has ended.
    let note = SenderNote { name: "millpond check".to_owned(), has_ended: true, ..SenderNote::default() };
    let mut connection = RealDialer.connect(destination).await?;
    Ok(connection.append(&Batch::default(), Some(&note)).await?.note.is_some())
}
