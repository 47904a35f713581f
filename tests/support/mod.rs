//! What the tests of all tiers and the benchmark share. Everything listens on loopback only.
#![allow(dead_code, reason = "each of them uses a part")]

pub mod collector;
pub mod flume_log;
pub mod guide;
pub mod hdfs;
pub mod hive;
pub mod java;
#[cfg(feature = "kafka")]
pub mod kafka;
pub mod metastore;
pub mod mock_registry;
pub mod mock_s3;
pub mod readers;
pub mod router;
pub mod s3;
pub mod secured;
pub mod sender;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

pub fn try_for(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !condition() {
        if started.elapsed() > limit {
            return false;
        }
        std::thread::sleep((started.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(200)));
    }
    true
}

#[track_caller]
pub fn wait_for(what: &str, condition: impl FnMut() -> bool) {
    assert!(try_for(Duration::from_secs(240), condition), "waited in vain for {what}");
}

/// Below the ports that the kernel hands out, so that nothing takes it before it is used.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let candidates =
        std::iter::repeat_with(|| 20_000 + ((std::process::id() * 997 + NEXT.fetch_add(1, Relaxed)) % 12_000) as u16);
    candidates.into_iter().find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

pub fn listens(port: u16) -> bool {
    TcpStream::connect(("127.0.0.1", port)).is_ok()
}

pub fn now_ms() -> i64 {
    chrono::Utc::now().timestamp_millis()
}

/// Status and body.
pub fn http(port: u16, request: &str, headers: &str) -> Option<(u16, String)> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).ok()?;
    let mut reply = String::new();
    stream.set_read_timeout(Some(Duration::from_secs(30))).ok()?;
    stream.write_all(format!("{request} HTTP/1.0\r\nHost: 127.0.0.1:{port}\r\n{headers}\r\n").as_bytes()).ok()?;
    stream.read_to_string(&mut reply).ok()?;
    Some((reply.get(9..12)?.parse().ok()?, reply.split_once("\r\n\r\n")?.1.to_owned()))
}

/// Returns the status of the reply.
pub fn post(port: u16, target: &str, content_type: &str, body: &[u8]) -> u16 {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let head =
        format!("POST {target} HTTP/1.0\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\n\r\n", body.len());
    stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
    let mut start = [0; 12];
    stream.read_exact(&mut start).unwrap();
    String::from_utf8_lossy(&start[9..]).parse().unwrap()
}

/// Returns standard output, and fails unless the program succeeds.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}. .ci/run installs what the tests need"));
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(
        output.status.success(),
        "{command:?} failed:\n{}\n{}",
        String::from_utf8_lossy(&output.stderr),
        &text[..text.floor_char_boundary(4000)]
    );
    text
}

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Runs `fetch` on an empty folder of the cache, unless that has succeeded for this `recipe` before.
pub fn fetched(name: &str, recipe: &str, fetch: impl FnOnce(&Path)) -> PathBuf {
    static FETCHING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = FETCHING.lock();
    let root = std::env::var_os("LAB_CACHE").map(PathBuf::from);
    let dir = root.unwrap_or_else(|| std::env::home_dir().unwrap().join(".cache/millpond-lab")).join(name);
    if std::fs::read(dir.join("done")).unwrap_or_default() != recipe.as_bytes() {
        let _ = std::fs::remove_dir_all(&dir);
        std::fs::create_dir_all(&dir).unwrap();
        fetch(&dir);
        std::fs::write(dir.join("done"), recipe).unwrap();
    }
    dir
}

/// Adds to a file, which it makes if need be.
pub fn append(path: &Path, text: impl AsRef<[u8]>) {
    std::fs::File::options().create(true).append(true).open(path).unwrap().write_all(text.as_ref()).unwrap();
}

/// One line for each number.
pub fn numbered_lines(numbers: std::ops::Range<u64>) -> String {
    numbers.map(|number| format!("{number}\n")).collect()
}

/// Every file below a directory.
pub fn files_in(dir: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> = entries.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

/// A child that dies when this is dropped, or with the thread that started it.
pub struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    pub fn start(command: &mut Command, log: &Path) -> Self {
        let file = std::fs::File::create(log).unwrap();
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let child = command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file).spawn();
        Self {
            child: child.unwrap_or_else(|error| {
                panic!("cannot start {command:?}: {error}. .ci/run installs what the tests need")
            }),
            log: log.to_owned(),
        }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_log(&self, words: &str) {
        wait_for(words, || self.log().contains(words));
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns once every thread stands still.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        let threads = || std::fs::read_dir(format!("/proc/{}/task", self.id())).unwrap().flatten();
        wait_for("the stop", || {
            threads().all(|thread| {
                std::fs::read_to_string(thread.path().join("status")).map_or(true, |text| text.contains("State:\tT"))
            })
        });
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the exit", || self.exited().is_some());
        self.child.wait().unwrap()
    }

    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    fn proc(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.child.id())).unwrap()
    }

    pub fn peak_mib(&self) -> f64 {
        self.try_peak_mib().expect("it runs")
    }

    /// `None` once it has exited.
    pub fn try_peak_mib(&self) -> Option<f64> {
        Some(self.proc("status").split("VmHWM:").nth(1)?.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
    }

    pub fn cpu_seconds(&self) -> f64 {
        cpu_seconds(&self.proc("stat"))
    }
}

/// From the text of `/proc/PID/stat`.
pub fn cpu_seconds(stat: &str) -> f64 {
    stat.rsplit(')')
        .next()
        .unwrap()
        .split_whitespace()
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<f64>().unwrap() / 100.0)
        .sum()
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().filter(|line| !line.starts_with('\t')).collect();
            eprintln!("--- the end of {}", self.log.display());
            lines[lines.len().saturating_sub(25)..].iter().for_each(|line| eprintln!("{line:.400}"));
        }
    }
}

/// Properties of agent `a1` from a short form: settings end at `;` or a line's end, and the first letter of a
/// component's name tells its kind: `r` source, `c` channel, `k` sink, `g` group. The lists are added.
pub fn properties(short: &str) -> String {
    let mut text = String::new();
    let mut lists = std::collections::BTreeMap::<_, Vec<_>>::new();
    for setting in short.split([';', '\n']).map(str::trim).filter(|setting| !setting.is_empty()) {
        let name = setting.split('.').next().unwrap();
        let kind = ["sources", "channels", "sinks", "sinkgroups"]
            ["rckg".find(&name[..1]).unwrap_or_else(|| panic!("{setting}"))];
        let list = lists.entry(kind).or_default();
        list.extend((!list.contains(&name)).then_some(name));
        text += &format!("a1.{kind}.{setting}\n");
    }
    lists.into_iter().map(|(kind, names)| format!("a1.{kind} = {}\n", names.join(" "))).collect::<String>()
        + text.as_str()
}

/// Source `r`, channel `c`, and sink `k` with text files that roll by time only.
pub fn usual(port: u16, channel: &str, path: &str) -> String {
    format!(
        "r.type=avro; r.bind=127.0.0.1; r.port={port}; r.channels=c; c.type={channel}; c.capacity=1000000; c.transactionCapacity=10000
         k.type=hdfs; k.channel=c; k.hdfs.path={path}; k.hdfs.rollInterval=60; k.hdfs.rollSize=0; k.hdfs.rollCount=0
         k.hdfs.batchSize=2000; k.hdfs.txnEventMax=2000; k.hdfs.fileType=DataStream; k.hdfs.writeFormat=Text\n"
    )
}
