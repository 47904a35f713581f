//! What a period waits for, by the same figures from which each collector decides. Plain functions.

use super::collector_state::{CollectorState, StoredHold};

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Open,
    Waiting(String),
    Complete,
}

/// Those that are not ready for the period; or if all are, those that have not finished it.
pub fn holders(end: i64, all: &[CollectorState]) -> impl Iterator<Item = &CollectorState> {
    let has_not_finished =
        move |one: &&CollectorState| !one.is_current() || one.closed() < Some(end) || one.held_in(end).is_some();
    let behind = move || all.iter().filter(|one| !one.retired).filter(has_not_finished);
    let unready = move |one: &CollectorState| one.silent || !one.is_current() || one.ready < Some(end);
    let all_ready = !behind().any(unready);
    behind().filter(move |one| all_ready || unready(one))
}

pub fn judge(end: i64, now_ms: i64, all: &[CollectorState]) -> Verdict {
    // A collector of another release holds up only what is not complete yet.
    let is_complete_on = |one: &CollectorState| one.closed() >= Some(end) && one.held_in(end).is_none();
    let holders = holders(end, all).filter(|one| !is_complete_on(one));
    let mut reasons: Vec<_> = holders.map(|one| reason(one, end)).collect();
    reasons.sort();
    reasons.dedup();
    if reasons.is_empty() && all.iter().any(|one| one.closed() >= Some(end)) {
        Verdict::Complete
    } else if end > now_ms {
        Verdict::Open
    } else if reasons.is_empty() {
        Verdict::Waiting("a collector to start".to_owned())
    } else {
        Verdict::Waiting(reasons.join("; "))
    }
}

fn reason(one: &CollectorState, end: i64) -> String {
    let name = &one.name;
    if one.silent {
        format!("collector {name}, which is not running or cannot reach the store")
    } else if !one.is_current() {
        format!("collector {name}, which runs another release")
    } else if one.ready < Some(end) {
        why_not_ready(one, end)
    } else {
        why_not_finished(one, end)
    }
}

fn why_not_ready(one: &CollectorState, end: i64) -> String {
    let name = &one.name;
    if let Some(why) = &one.refusal {
        format!("collector {name}, which takes no events {why}")
    } else if one.due_by_clock.is_some_and(|time| time < end) {
        "the clock (partition.delay)".to_owned()
    } else if one.due < Some(end) {
        format!(
            "collector {name} until it has taken events for as long as partition.delay. It has just started, or has refused events"
        )
    } else if one.read_until.is_some_and(|time| time < end) {
        "the consumer group to catch up with Kafka".to_owned()
    } else if one.awaited_count > 0 {
        let others = one.awaited_count.saturating_sub(one.awaited.len());
        let more = if others > 0 { format!(" and {others} more") } else { String::new() };
        format!("sender {}{more}, at {name}", one.awaited.join(", "))
    } else if one.quiet_until.is_none() {
        format!("collector {name} until it has run for as long as partition.quiet")
    } else {
        format!("a sender that is behind, at {name}")
    }
}

fn why_not_finished(one: &CollectorState, end: i64) -> String {
    let name = &one.name;
    match (one.held_in(end), &one.obstacle) {
        (Some((directory, StoredHold::Obstructed)), _) => format!("directory {directory}, which is held up at {name}"),
        (Some((directory, StoredHold::Rejects)), _) => {
            format!(
                "directory {directory}, which has too many rejects. Retry them, or run `millpond mark --accept-rejects`"
            )
        }
        (Some((directory, _)), _) => format!("directory {directory}, which is held up"),
        (None, Some(obstacle)) => format!("{obstacle}, at {name}"),
        (None, None) => format!("collector {name} to finish its files"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(name: &str, due: i64, ready: i64, watermark: i64) -> CollectorState {
        CollectorState {
            due_by_clock: Some(due),
            due: Some(due),
            quiet_until: Some(ready),
            ready: Some(ready),
            ..CollectorState::with_watermark(name.into(), Some(watermark))
        }
    }

    #[test]
    fn a_period_names_what_it_waits_for() {
        let waits = |text: &str| Verdict::Waiting(text.into());
        let both = [at("a", 40, 40, 10), at("b", 40, 20, 10)];
        assert_eq!(judge(10, 55, &both), Verdict::Complete);
        assert_eq!(judge(30, 55, &both), waits("a sender that is behind, at b"));
        assert_eq!(judge(50, 55, &both), waits("the clock (partition.delay)"));
        assert_eq!(judge(60, 55, &both), Verdict::Open);
        let parked = CollectorState { obstacle: Some("parked directory /d".into()), ..at("b", 40, 40, 10) };
        assert_eq!(judge(20, 55, &[at("a", 40, 40, 20), parked]), waits("parked directory /d, at b"));
        let dead = CollectorState { silent: true, ..at("b", 40, 40, 10) };
        assert_eq!(
            judge(20, 55, &[at("a", 40, 40, 20), dead.clone()]),
            waits("collector b, which is not running or cannot reach the store")
        );
        assert_eq!(judge(20, 55, &[at("a", 40, 40, 20), CollectorState { retired: true, ..dead }]), Verdict::Complete);
    }
}
