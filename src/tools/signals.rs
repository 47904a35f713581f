//! Lets a command that changes directories stop at a safe point.

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::output::say;

/// The first signal lets what is under way end, so that no directory is left with its events twice.
pub fn stop_at_signal() -> Result<CancellationToken> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let stop = CancellationToken::new();
    let stopping = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
                _ = hangup.recv() => {}
            }
            if stopping.is_cancelled() {
                crate::base::env::exit(1);
            }
            stopping.cancel();
            let _ = say("Stopping at the next safe point. A second signal stops at once.");
        }
    });
    Ok(stop)
}
