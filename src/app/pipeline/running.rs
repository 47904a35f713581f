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
    /// Tells of lines that the source cannot take from its files.
    pub fn unread_files(&self) -> Option<String> {
        let problems = self.source.reading()?.problems;
        let problem = problems.into_iter().find(Problem::leaves_lines_unread).map(|problem| problem.text);
        let why = problem.or_else(|| self.source.obstacle())?;
        Some(format!("source {} has not read everything: {why}", self.intake.name))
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
