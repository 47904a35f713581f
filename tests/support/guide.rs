//! Follows a guide of the manual, as its reader would.
//!
//! In a `console` block, each line that starts with `$ ` is run, and must print the lines below it. There, `...` stands
//! for any text. A block that starts with the comment `Save as FILE` or `Add to FILE` is written to that file.

use std::collections::VecDeque;
use std::process::Command;
use std::time::Duration;

use regex::Regex;

use super::collector::Collector;
use super::{Daemon, append, repository, try_for, wait_for};

/// These commands change nothing. A reader who does not see the shown output yet would try them again.
const LOOKS: &str = r"^(ls|cat|curl|millpond (status|cat|partitions|verify)) |^millpond (status|rejects)$";

enum Step {
    Heading(String),
    Write { file: String, text: String, adds: bool },
    Run { line: String, shown: String },
}

pub struct Guide {
    agents: Vec<Daemon>,
    steps: VecDeque<Step>,
    /// The reader's home directory and environment.
    pub reader: Collector,
    /// The text of the guide, with the addresses of the test.
    pub text: String,
}

impl Guide {
    /// Each replacement is a text of the guide, and what stands for it in the test.
    pub fn open(name: &str, reader: Collector, replacements: &[[&str; 2]]) -> Self {
        let mut text = std::fs::read_to_string(repository(&format!("docs/guides/{name}.md"))).unwrap();
        text = text.replace("41414", "MONITOR").replace("4141", &reader.port.to_string());
        text = text.replace("MONITOR", &reader.monitor.to_string());
        for [written, here] in replacements {
            text = text.replace(written, here);
        }
        text = text.replace("/home/you", reader.home.path().to_str().unwrap());
        std::fs::create_dir(reader.path("bin")).unwrap();
        std::os::unix::fs::symlink(&reader.program, reader.path("bin/millpond")).unwrap();
        let steps = steps(&text);
        assert!(steps.iter().any(|step| matches!(step, Step::Run { .. })), "{name} has no command");
        Self { agents: Vec::new(), steps, reader, text }
    }

    /// Takes the steps before this heading.
    pub fn follow_up_to(&mut self, heading: &str) {
        loop {
            match self.steps.pop_front().unwrap_or_else(|| panic!("the guide has no heading {heading}")) {
                Step::Heading(reached) if reached == heading => return,
                step => self.take(step),
            }
        }
    }

    pub fn follow(&mut self) {
        while let Some(step) = self.steps.pop_front() {
            self.take(step);
        }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Heading(_) => {}
            Step::Write { file, text, adds: true } => append(&self.reader.path(&file), text),
            Step::Write { file, text, adds: false } => std::fs::write(self.reader.path(&file), text).unwrap(),
            Step::Run { line, shown } => match line.strip_suffix(" &") {
                Some(agent) => self.start(agent),
                None => self.run(&line, &shown),
            },
        }
    }

    fn shell(&self, line: &str) -> Command {
        let mut shell = self.reader.prepare("bash".as_ref());
        shell.args(["-o", "pipefail", "-c", &format!("PATH=$HOME/bin:$PATH; exec 2>&1; {line}")]);
        shell
    }

    fn start(&mut self, line: &str) {
        let log = self.reader.path(&format!("bin/{}.log", self.agents.len()));
        let mut agent = Daemon::start(&mut self.shell(&format!("exec {line}")), &log);
        let process = format!("process {})", agent.id());
        wait_for(line, || {
            assert!(agent.exited().is_none(), "`{line}` has exited");
            let status = self.reader.command("status").output().unwrap().stdout;
            String::from_utf8_lossy(&status).lines().any(|line| line.contains(&process) && !line.contains("NOT READY"))
        });
        self.agents.push(agent);
    }

    fn run(&self, line: &str, shown: &str) {
        let pattern = regex::escape(shown.trim_end()).replace(r"\.\.\.", "(?s:.*)");
        let expected = Regex::new(&format!(r"\A{pattern}\z")).unwrap();
        let patience = if Regex::new(LOOKS).unwrap().is_match(line) { 240 } else { 0 };
        let mut printed = String::new();
        let is_as_shown = try_for(Duration::from_secs(patience), || {
            let output = self.shell(line).output().unwrap();
            printed = String::from_utf8_lossy(&output.stdout).trim_end().to_owned();
            output.status.success() && expected.is_match(&printed)
        });
        assert!(is_as_shown, "`{line}` has failed, or has printed\n{printed}\nThe guide shows\n{shown}");
    }
}

fn steps(guide: &str) -> VecDeque<Step> {
    let file_comment = Regex::new(r"^(?:#|//) (Save as|Add to) (\S+)\n").unwrap();
    let mut steps = VecDeque::new();
    for (index, part) in guide.split("```").enumerate() {
        let (language, text) = part.split_once('\n').unwrap_or_default();
        if index % 2 == 0 {
            steps.extend(text.lines().filter_map(|line| Some(Step::Heading(line.strip_prefix("## ")?.to_owned()))));
        } else if let Some(found) = file_comment.captures(text) {
            steps.push_back(Step::Write {
                file: found[2].to_owned(),
                text: text.to_owned(),
                adds: &found[1] == "Add to",
            });
        } else if language == "console" {
            for command in format!("\n{}", text.replace("\\\n", "")).split("\n$ ").skip(1) {
                let (line, shown) = command.split_once('\n').unwrap_or((command, ""));
                steps.push_back(Step::Run { line: line.to_owned(), shown: shown.to_owned() });
            }
        }
    }
    steps
}
