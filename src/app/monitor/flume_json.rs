//! The JSON of Flume's HTTP monitor, so that old checks keep working. Every value is a string.

use serde_json::{Map, Value};

use crate::app::pipeline::status::Status;

pub fn render(status: &Status) -> String {
    let mut all = Map::new();
    let mut add = |kind: &str, name: &str, numbers: &[(&str, u64)], texts: &[(&str, String)]| {
        let common =
            [("Type", kind.to_owned()), ("StartTime", status.started_ms.to_string()), ("StopTime", "0".to_owned())];
        let members =
            numbers.iter().map(|(key, number)| (*key, number.to_string())).chain(texts.iter().cloned()).chain(common);
        all.insert(format!("{kind}.{name}"), members.collect());
    };
    for source in &status.sources {
        let stats = &source.stats;
        let numbers = [
            ("EventReceivedCount", stats.received.get()),
            ("EventAcceptedCount", stats.accepted.get()),
            ("AppendReceivedCount", stats.appends.get()),
            ("AppendAcceptedCount", stats.appends_accepted.get()),
            ("AppendBatchReceivedCount", stats.batches.get()),
            ("AppendBatchAcceptedCount", stats.batches_accepted.get()),
            ("OpenConnectionCount", source.senders.len() as u64),
            ("ChannelWriteFail", stats.refused.get()),
            (
                "EventReadFail",
                source.reading.as_ref().map_or(0, |reading| reading.problems.len() as u64 + reading.further_problems),
            ),
            ("GenericProcessingFail", 0),
        ];
        add("SOURCE", &source.name, &numbers, &[]);
    }
    for channel in &status.channels {
        let stats = &channel.stats;
        let mut numbers = vec![
            ("ChannelSize", channel.backlog),
            ("ChannelCapacity", channel.capacity),
            ("EventPutAttemptCount", stats.put_attempts.get()),
            ("EventPutSuccessCount", stats.put.get()),
            ("EventTakeAttemptCount", stats.taken.get()),
            ("EventTakeSuccessCount", stats.delivered.get()),
        ];
        let mut texts = vec![(
            "ChannelFillPercentage",
            java_double((channel.backlog as f64 * 100.0 / channel.capacity as f64).min(100.0)),
        )];
        if channel.durable {
            numbers.extend([
                ("Closed", 0),
                ("Unhealthy", (stats.lost.get() > 0).into()),
                ("EventPutErrorCount", stats.put_errors.get()),
                ("EventTakeErrorCount", stats.take_errors.get()),
                ("CheckpointWriteErrorCount", stats.ledger_errors.get()),
                ("CheckpointBackupWriteErrorCount", 0),
            ]);
            texts.push(("Open", "true".to_owned()));
        }
        add("CHANNEL", &channel.name, &numbers, &texts);
    }
    for sink in status.sinks.iter().filter(|sink| sink.path.is_some()) {
        let stats = &sink.stats;
        let unreadable = status
            .channels
            .iter()
            .filter(|channel| channel.name == sink.channel)
            .map(|channel| channel.stats.take_errors.get())
            .sum();
        let numbers = [
            ("ConnectionCreatedCount", stats.files_opened.get() + stats.connections_opened.get()),
            ("ConnectionClosedCount", stats.files_closed.get() + stats.connections_closed.get()),
            ("ConnectionFailedCount", stats.failures.get()),
            // A sink never polls an empty channel.
            ("BatchEmptyCount", 0),
            ("BatchUnderflowCount", stats.short_batches.get()),
            ("BatchCompleteCount", stats.full_batches.get()),
            ("EventDrainAttemptCount", stats.taken.get()),
            ("EventDrainSuccessCount", stats.stored.get() + stats.rejected.get()),
            ("EventWriteFail", stats.failures.get()),
            ("ChannelReadFail", unreadable),
        ];
        add("SINK", &sink.name, &numbers, &[]);
    }
    Value::Object(all).to_string() + "\n"
}

fn java_double(value: f64) -> String {
    if value == 0.0 || value >= 0.001 {
        return format!("{value:?}");
    }
    let text = format!("{value:E}");
    if text.contains('.') { text } else { text.replace('E', ".0E") }
}

#[cfg(test)]
mod tests {
    #[test]
    fn doubles_look_like_javas() {
        assert_eq!(
            [0.0, 100.0, 12.5, 0.0005, 0.000125].map(super::java_double),
            ["0.0", "100.0", "12.5", "5.0E-4", "1.25E-4"]
        );
    }
}
