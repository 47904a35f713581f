//! What the configuration says of the periods of one path.

use std::time::Duration;

use crate::store::Address;
use crate::template::Directory;
use crate::time::Calendar;

/// Before any period.
pub const NEVER: i64 = i64::MIN;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub store: Address,
    pub directory: Directory,
    /// Of path and prefix together.
    pub calendar: Calendar,
    pub local_time: bool,
    pub delay: Duration,
    pub quiet: Duration,
    pub max_delay: Duration,
    pub marking: Option<Marking>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Marking {
    /// Of the path alone.
    pub calendar: Calendar,
    pub marker: Option<String>,
    /// Program and arguments; empty if there is none.
    pub command: Vec<String>,
    pub command_timeout: Duration,
    pub state_dir: String,
}

impl Settings {
    pub fn path(&self) -> String {
        self.store.url(&self.directory.to_string())
    }

    /// The time between two looks at the other collectors.
    pub fn round(&self) -> Duration {
        (self.quiet / 3).clamp(Duration::from_millis(300), Duration::from_secs(60))
    }
}
