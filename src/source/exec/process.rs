//! A command in a process group of its own, which ends with Millpond even if that is killed.

use std::io;
use std::process::{ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, ChildStderr, ChildStdout, Command};

use crate::base::limits::LINES_AT_ONCE;

/// The guard leads the group. It waits for the end of its input, which comes with Millpond's own, and then kills the group.
const GUARD: &str = "trap '' TERM HUP INT; read -r _; kill -s KILL 0";

/// Dropping it kills the command and its children.
pub struct Process {
    command: Child,
    group: Pid,
    /// It is not waited for while this lives, so that no other group can get the same id.
    _guard: Child,
}

pub struct Pipes {
    pub output: ChildStdout,
    pub errors: ChildStderr,
}

impl Process {
    pub fn start(words: &[String]) -> io::Result<(Self, Pipes)> {
        let broken = || io::Error::from(io::ErrorKind::BrokenPipe);
        let mut guard = Command::new("/bin/sh");
        guard.args(["-c", GUARD]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let guard = guard.process_group(0).spawn().map_err(|error| io::Error::other(format!("/bin/sh: {error}")))?;
        let group = guard.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)).ok_or_else(broken)?;

        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // The command must not speak for Millpond to systemd.
        let mut command = command.env_remove("NOTIFY_SOCKET").process_group(group.as_raw_pid()).spawn()?;
        let pipes = Pipes {
            output: command.stdout.take().ok_or_else(broken)?,
            errors: command.stderr.take().ok_or_else(broken)?,
        };
        // A larger pipe makes larger batches, and so fewer syncs.
        let _ = rustix::pipe::fcntl_setpipe_size(&pipes.output, LINES_AT_ONCE);
        Ok((Self { command, group, _guard: guard }, pipes))
    }

    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.command.wait().await
    }

    pub fn ask_to_end(&self) {
        let _ = kill_process_group(self.group, Signal::TERM);
    }

    pub fn kill(&mut self) {
        let _ = kill_process_group(self.group, Signal::KILL);
        // The command may have left its group.
        let _ = self.command.start_kill();
    }
}
