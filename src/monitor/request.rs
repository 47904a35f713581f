//! What the command line asks over the control socket, and the answers that are not a report or a sample.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::event::Filter;
use crate::journal::Choice;
use crate::journal::retry::Retried;

pub const MAX_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    Drain,
    Tail(Filter),
    /// `journal` is the directory.
    Retry {
        journal: PathBuf,
        choice: Choice,
        headers: Vec<(String, String)>,
    },
    Discard {
        journal: PathBuf,
        choice: Choice,
    },
}

impl Request {
    /// A request without arguments is one word, which every release understands.
    pub fn to_line(&self) -> serde_json::Result<String> {
        match self {
            Self::Status => Ok("status".to_owned()),
            Self::Drain => Ok("drain".to_owned()),
            Self::Tail(filter) if filter.is_empty() => Ok("tail".to_owned()),
            _ => serde_json::to_string(self),
        }
    }

    pub fn from_line(line: &str) -> serde_json::Result<Self> {
        match line.trim() {
            "status" => Ok(Self::Status),
            "drain" => Ok(Self::Drain),
            "tail" => Ok(Self::Tail(Filter::default())),
            json => serde_json::from_str(json),
        }
    }
}

/// A retry answers again and again, until no event is on its way.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RejectsAnswer {
    Retried(Retried),
    Discarded(u64),
    Failed(String),
}
