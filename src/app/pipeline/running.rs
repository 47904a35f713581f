//! A source or a sink that runs, with the settings that it was started with.

use std::sync::Arc;

use crate::app::config::Sink;
use crate::sink::Handle;
use crate::source::{self, Intake, Problem, Source};

pub struct RunningSource {
    pub settings: source::Settings,
    pub intake: Arc<Intake>,
    pub source: Arc<dyn Source>,
}

impl RunningSource {
    /// Tells why a source of files or of a command does not read at all. The source must still run.
    pub fn obstacle_to_reading(&self) -> Option<String> {
        self.source.reading()?;
        Some(self.has_not_read(&self.source.obstacle()?))
    }

    /// Tells of lines that the source has left in its files. The source must have stopped.
    pub fn unread_lines(&self) -> Option<String> {
        let reading = self.source.reading()?;
        if let Some(problem) = reading.problems.into_iter().find(Problem::leaves_lines_unread) {
            return Some(self.has_not_read(&problem.text));
        }
        let files = reading.files_with_unfinished_lines.join(", ");
        let remedy = "If that line is complete, add an LF, start the agent, and drain again";
        (!files.is_empty()).then(|| self.has_not_read(&format!("the last line has no LF in {files}. {remedy}")))
    }

    fn has_not_read(&self, why: &str) -> String {
        format!("source {} has not read everything: {why}", self.intake.name)
    }

    /// Why senders should go elsewhere.
    pub fn obstacle(&self) -> Option<String> {
        self.source.obstacle().or_else(|| Some(self.intake.batcher().obstacle()?.to_string()))
    }
}

#[derive(Clone)]
pub struct RunningSink {
    pub settings: Sink,
    pub handle: Arc<Handle>,
}
