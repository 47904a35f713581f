//! The tracker's part in waiting for named senders. `senders` decides who is awaited.

use std::collections::BTreeMap;

use super::{PartitionTracker, State};
use crate::base::limits::{BARRIERS, SENDERS};
use crate::java::time::{self, Slots};
use crate::journal::{Fact, Heard, Section, Unpublished};
use crate::partition::observe::Observed;
use crate::partition::senders::{self, SenderProgress};

/// How many awaited senders a state file, or a line of the log, names.
pub(super) const NAMED_SENDERS: usize = 20;
/// For each path, the time of the latest retirement of a sender that this journal has obeyed.
const OBEYED: Section<i64> = Section::new("retired-senders");

impl PartitionTracker {
    pub(super) fn senders_are_heard(&self, state: &mut State, observed: &Observed) {
        let Some(marking) = self.settings.marking.as_ref().filter(|_| !observed.senders.is_empty()) else { return };
        let mut slots = Slots::new(marking.calendar);
        for (name, time) in &observed.senders {
            let passed_ms = Some(*time).filter(|_| !observed.is_spoken_for);
            self.sender_is_heard(state, &mut slots, name, passed_ms, observed.received_ms);
        }
    }

    pub fn sender_reports(&self, name: &str, progress: SenderProgress) {
        // Events that are filed by their time of receipt are never late.
        let Some(marking) = self.settings.marking.as_ref().filter(|_| !self.settings.local_time) else { return };
        let now_ms = self.channel.env.now_ms();
        // No period waits for a sender for longer than that.
        let earliest_ms = now_ms.saturating_sub(self.settings.max_delay.as_millis() as i64);
        let passed_ms = match progress {
            SenderProgress::ReadUntil(time_ms) => Some(time_ms.clamp(earliest_ms, now_ms)),
            SenderProgress::Unknown => Some(earliest_ms),
            SenderProgress::Ended => None,
        };
        self.sender_is_heard(&mut self.state.lock(), &mut Slots::new(marking.calendar), name, passed_ms, now_ms);
    }

    /// Without `passed_ms`, the sender is forgotten.
    fn sender_is_heard(&self, state: &mut State, slots: &mut Slots, name: &str, passed_ms: Option<i64>, now_ms: i64) {
        let mut ledger = self.channel.partitions();
        let Some(passed_ms) = passed_ms else { return ledger.sender_heard(&self.path, name, None) };
        let Some(last) = slots.of(now_ms).map(|slot| slot.start) else { return };
        let Some(passed) = slots.of(passed_ms).map(|slot| slot.start) else { return };
        let known = &ledger.periods(&self.path).senders;
        let heard = match known.get(name) {
            Some(old) => Heard { passed: old.passed.max(passed), last: old.last.max(last) },
            None if known.len() < SENDERS => Heard { passed, last },
            None => {
                state.too_many_senders = true;
                return;
            }
        };
        ledger.sender_heard(&self.path, name, Some(heard));
    }

    pub(in crate::partition) fn knows_senders(&self) -> bool {
        !self.channel.partitions().periods(&self.path).senders.is_empty()
    }

    pub(super) fn await_senders(&self, state: &mut State) {
        let Some(marking) = &self.settings.marking else { return };
        let ledger = self.channel.partitions();
        let closed = state.last_barrier();
        let due = state.readiness.due();
        // Most of the time no period is due, and then the senders need no look.
        let is_due = marking.calendar.period(closed).is_none_or(|next| next.end <= due);
        let senders = senders::merged(&ledger.periods(&self.path).senders, &state.others.passed).take_while(|_| is_due);
        state.awaited = senders::awaited(senders, closed, due, marking.calendar);

        // Until then, a sender may only have passed at a collector that has not published yet.
        let overdue = due.saturating_sub(2 * self.settings.round().as_millis() as i64);
        if let Some(end) = state.awaited.period_end.filter(|end| (state.logged_awaited + 1..=overdue).contains(end)) {
            state.logged_awaited = end;
            let names = &state.awaited.names;
            tracing::warn!(
                path = self.path,
                senders = names.len(),
                names = names[..names.len().min(NAMED_SENDERS)].join(", "),
                "the period that ends at {} waits for senders. If one is gone for good, run `millpond retire NAME`",
                time::show(end)
            );
        }
    }

    /// The senders that periods up to `time` still wait for.
    pub(super) fn silent_until(&self, state: &State, time: i64) -> Vec<Unpublished> {
        let ledger = self.channel.partitions();
        let all = senders::merged(&ledger.periods(&self.path).senders, &state.others.passed);
        let by_period = self.periods_waiting_for(all.filter(|(_, heard)| heard.passed < time), state, time);
        for (end, names) in &by_period {
            tracing::warn!(
                path = self.path,
                senders = names.len(),
                first = names[0],
                "the period that ends at {} waits no longer for senders that are silent",
                time::show(*end)
            );
        }
        self.as_silent(by_period)
    }

    /// The names that each open period waits for, by its end.
    fn periods_waiting_for<'a>(
        &self,
        senders: impl Iterator<Item = (&'a String, Heard)>,
        state: &State,
        until: i64,
    ) -> BTreeMap<i64, Vec<String>> {
        let mut by_period = BTreeMap::<i64, Vec<String>>::new();
        let Some(marking) = &self.settings.marking else { return by_period };
        for (name, heard) in senders {
            let periods = senders::waiting_for(heard, state.last_barrier(), marking.calendar).take(BARRIERS);
            for period in periods.take_while(|period| period.end <= until) {
                by_period.entry(period.end).or_default().push(name.clone());
            }
        }
        by_period
    }

    fn as_silent(&self, by_period: BTreeMap<i64, Vec<String>>) -> Vec<Unpublished> {
        let fact = |(period_end, names)| Unpublished { path: self.path.clone(), period_end, fact: Fact::Silent(names) };
        by_period.into_iter().map(fact).collect()
    }

    /// Forgets each sender once after an operator has retired it, so one that returns is awaited again. The periods that
    /// have ended without it name it as silent.
    pub(in crate::partition) fn senders_are_retired(&self, retired_ms: &BTreeMap<String, i64>) {
        let state = self.state.lock();
        let mut ledger = self.channel.partitions();
        let obeyed = OBEYED.get(ledger.sections(), &self.path);
        let Some(&latest) = retired_ms.values().max().filter(|latest| Some(**latest) > obeyed) else { return };
        let is_retired = |name: &String, heard: Heard| {
            retired_ms.get(name).is_some_and(|time| Some(*time) > obeyed && heard.last <= *time)
        };
        let all = senders::merged(&ledger.periods(&self.path).senders, &state.others.passed);
        let retired: Vec<_> = all.filter(|(name, heard)| is_retired(name, *heard)).collect();
        let silent = self.as_silent(self.periods_waiting_for(retired.iter().copied(), &state, latest));
        let names: Vec<_> = retired.into_iter().map(|(name, _)| name.clone()).collect();
        for fact in silent {
            ledger.awaits_publishing(fact);
        }
        for name in names {
            tracing::info!(
                path = self.path,
                sender = name,
                "an operator has retired a sender, so no period waits for it"
            );
            ledger.sender_heard(&self.path, &name, None);
        }
        OBEYED.set(ledger.sections(), &self.path, &latest);
    }

    /// Whether a period that is due waits for a sender, as far as this collector alone can tell.
    pub(in crate::partition) fn needs_other_senders(&self) -> bool {
        let Some(marking) = &self.settings.marking else { return false };
        let state = self.state.lock();
        let ledger = self.channel.partitions();
        let own = ledger.periods(&self.path).senders.iter().map(|(name, heard)| (name, *heard));
        senders::awaited(own, state.last_barrier(), state.readiness.due(), marking.calendar).period_end.is_some()
    }
}
