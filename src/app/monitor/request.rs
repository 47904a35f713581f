//! What the command line asks over the control socket, and the answers that are not a report or a sample.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::base::event::Filter;
use crate::intake::rejects::retry::Order;
use crate::intake::rejects::survey::Survey;
use crate::journal::Sums;
use crate::journal::rejects::Choice;

pub const MAX_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    Drain,
    /// The answer is the number of events.
    Resend,
    Tail(Filter),
    /// `journal` is the directory.
    SurveyStore {
        journal: PathBuf,
        choice: Choice,
        samples: usize,
    },
    ChangeRejects {
        journal: PathBuf,
        order: Order,
        patience_seconds: u32,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RejectsAnswer {
    /// `None` if the channel has no `rejects.path`.
    Surveyed(Option<Survey>),
    Changed(Box<RejectsOutcome>),
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub struct RejectsOutcome {
    /// What has become of the retried events so far.
    pub retried: Sums,
    pub discarded: u64,
    /// How many events stay, for each reason.
    pub left: BTreeMap<String, u64>,
}
