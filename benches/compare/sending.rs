//! A sender: TAILDIR into the Avro sink, beside Flume's, and beside rsyslog's `imfile` into TCP.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::support::collector::Collector;
use crate::support::java::{FLUME_1_11, Flume, TAILDIR, jars, java};
use crate::support::{Daemon, files_in, now_ms, usual, wait_for};

const FILES: u64 = 100;
const IDLE_FILES: u64 = 10_000;
const BACKLOG: u64 = 3_000_000;
/// The lines that all files together get in a second of the steady load, and how long that lasts.
const STEADY_RATE: u64 = 50_000;
const STEADY_SECONDS: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Program {
    Millpond,
    Flume,
    Rsyslog,
}

enum Process {
    Millpond(Collector),
    Flume(Flume),
    Rsyslog(Daemon),
}

/// A sender, with its logs and with what receives its lines.
struct Setup {
    process: Process,
    logs: PathBuf,
    collector: Collector,
    lines_over_tcp: Arc<AtomicU64>,
    written: u64,
}

/// A line of 150 bytes that begins with the time.
fn line(number: u64, now_ms: i64) -> String {
    format!(
        "{:<149}\n",
        format!("{now_ms} 10.0.{}.{} GET /items/{number} HTTP/1.1 200 {}", number % 250, number % 199, number % 9973)
    )
}

fn count_lines() -> (u16, Arc<AtomicU64>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let lines = Arc::<AtomicU64>::default();
    let counted = lines.clone();
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 20];
        for mut stream in listener.incoming().flatten() {
            while let Ok(len @ 1..) = stream.read(&mut buffer) {
                counted.fetch_add(memchr::memchr_iter(b'\n', &buffer[..len]).count() as u64, Relaxed);
            }
        }
    });
    (port, lines)
}

impl Setup {
    /// The collector discards the lines, unless `settings` say otherwise.
    fn start(program: Program, files: u64, settings: &str) -> Self {
        let mut collector = Collector::new();
        collector.configure(&(usual(collector.port, "memory", "file:out") + "k.type=null;" + settings));
        collector.start();
        let logs = collector.path("logs");
        fs::create_dir(&logs).unwrap();
        (0..files).for_each(|file| fs::write(logs.join(format!("{file}.log")), line(file, now_ms())).unwrap());
        let (tcp_port, lines_over_tcp) = count_lines();
        let settings = format!(
            "r.type=TAILDIR; r.channels=c; r.filegroups=f; r.filegroups.f={}/.*log; c.type=memory; c.capacity=1000000
             k.type=avro; k.channel=c; k.hostname=127.0.0.1; k.port={}\n",
            logs.display(),
            collector.port
        );
        let process = match program {
            Program::Millpond => {
                let mut sender = Collector::new();
                sender.configure(&settings);
                sender.start();
                Process::Millpond(sender)
            }
            Program::Flume => {
                // Large batches and a short queue cost Flume least.
                let tuned = "r.batchSize=5000; k.batch-size=5000; c.transactionCapacity=5000; c.capacity=20000; c.byteCapacity=0; c.keep-alive=60";
                Process::Flume(Flume::start_with(
                    java(&[FLUME_1_11, TAILDIR].map(jars).join(":"), false),
                    &(settings + tuned),
                    &[],
                ))
            }
            Program::Rsyslog => {
                let home = collector.home.path().display();
                let text = format!(
                    r#"global(workDirectory="{home}")
                       module(load="imfile")
                       template(name="line" type="list") {{ property(name="msg") constant(value="\n") }}
                       main_queue(queue.dequeueBatchSize="4096" queue.size="100000")
                       input(type="imfile" file="{home}/logs/*.log" tag="t")
                       action(type="omfwd" target="127.0.0.1" port="{tcp_port}" protocol="tcp" template="line")"#
                );
                fs::write(collector.path("rsyslog.conf"), text).unwrap();
                let mut command = Command::new("/usr/sbin/rsyslogd");
                command.args(["-n", "-i", "NONE", "-f"]).arg(collector.path("rsyslog.conf"));
                Process::Rsyslog(Daemon::start(&mut command, &collector.path("rsyslog.log")))
            }
        };
        let setup = Self { process, logs, collector, lines_over_tcp, written: files };
        setup.wait_for_all();
        setup
    }

    fn daemon(&self) -> &Daemon {
        match &self.process {
            Process::Millpond(sender) => sender,
            Process::Flume(flume) => &flume.daemon,
            Process::Rsyslog(daemon) => daemon,
        }
    }

    fn wait_for_all(&self) {
        let received =
            || self.collector.metric("source_accepted_events_total") as u64 + self.lines_over_tcp.load(Relaxed);
        wait_for("all lines", || received() >= self.written);
    }

    fn open_logs(&self) -> Vec<File> {
        (0..FILES)
            .map(|file| File::options().append(true).open(self.logs.join(format!("{file}.log"))).unwrap())
            .collect()
    }

    /// Returns the lines for each second of the sender's CPU.
    fn measure(&mut self, lines: u64, write: impl FnOnce(&Self)) -> f64 {
        let before = self.daemon().cpu_seconds();
        write(self);
        self.written += lines;
        self.wait_for_all();
        lines as f64 / (self.daemon().cpu_seconds() - before)
    }

    /// The sender finds many lines at once.
    fn backlog(&mut self) -> f64 {
        let text: String = (0..BACKLOG / FILES).map(|number| line(number, now_ms())).collect();
        self.measure(BACKLOG, |setup| {
            setup.daemon().freeze();
            setup.open_logs().iter_mut().for_each(|log| log.write_all(text.as_bytes()).unwrap());
            setup.daemon().signal(rustix::process::Signal::CONT);
        })
    }

    /// Each of so many files gets lines a hundred times a second.
    fn steady(&mut self, files: usize, rate: u64) -> f64 {
        self.measure(rate * STEADY_SECONDS, |setup| {
            let mut logs = setup.open_logs();
            let started = Instant::now();
            for step in 0..100 * STEADY_SECONDS {
                std::thread::sleep(Duration::from_millis(10 * step).saturating_sub(started.elapsed()));
                let text: String = (0..rate / 100 / files as u64).map(|number| line(number, now_ms())).collect();
                logs[..files].iter_mut().for_each(|log| log.write_all(text.as_bytes()).unwrap());
            }
        })
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn run(rounds: usize, is_alone: bool) {
    let programs =
        if is_alone { &[Program::Millpond][..] } else { &[Program::Millpond, Program::Flume, Program::Rsyslog] };
    let mut setups: Vec<_> = programs.iter().map(|program| Setup::start(*program, FILES, "")).collect();
    // The first backlog warms each program up.
    setups.iter_mut().for_each(|setup| _ = setup.backlog());
    type Load = fn(&mut Setup) -> f64;
    let workloads: [(&str, Load); 3] = [
        ("a backlog in 100 files", Setup::backlog),
        ("50,000 lines a second in one file", |setup| setup.steady(1, STEADY_RATE)),
        ("50,000 lines a second in 100 files", |setup| setup.steady(FILES as usize, STEADY_RATE)),
    ];
    println!(
        "| Lines for each CPU second | {} |",
        Vec::from_iter(programs.iter().map(|program| format!("{program:?}"))).join(" | ")
    );
    for (title, workload) in workloads {
        let all: Vec<Vec<f64>> = (0..rounds).map(|_| setups.iter_mut().map(workload).collect()).collect();
        let cell = |index: usize| {
            let ratio = median(all.iter().map(|round| round[0] / round[index]).collect());
            format!(
                "{:.0} (Millpond has {ratio:.2} times that)",
                median(all.iter().map(|round| round[index]).collect())
            )
        };
        println!("| {title} | {} |", Vec::from_iter((0..setups.len()).map(cell)).join(" | "));
    }
    println!(
        "| Peak MiB | {} |",
        Vec::from_iter(setups.iter().map(|setup| format!("{:.1}", setup.daemon().peak_mib()))).join(" | ")
    );
    drop(setups);
    latency(1, 100);
    latency(FILES as usize, 10_000);
    idle(FILES);
    idle(IDLE_FILES);
}

/// From the write of a line to its time of receipt at the collector.
fn latency(files: usize, rate: u64) {
    let keeps = "k.type=hdfs; k.serializer=header_and_text; r.interceptors=t; r.interceptors.t.type=timestamp";
    let mut setup = Setup::start(Program::Millpond, FILES, keeps);
    setup.steady(files, rate);
    setup.collector.drain();
    let text: String =
        files_in(&setup.collector.path("out")).iter().map(|path| fs::read_to_string(path).unwrap()).collect();
    let delay = |line: &str| {
        let mut numbers =
            line.split(|char: char| !char.is_ascii_digit()).filter_map(|digits| digits.parse::<i64>().ok());
        numbers.next().unwrap() - numbers.next().unwrap()
    };
    let mut delays: Vec<_> = text.lines().skip(FILES as usize).map(delay).collect();
    delays.sort_unstable();
    let [median, p99] = [50, 99].map(|percent| delays[delays.len() * percent / 100]);
    println!("{rate} lines a second in {files} files reach the collector in {median} ms, and 99% in {p99} ms");
}

fn idle(files: u64) {
    let setup = Setup::start(Program::Millpond, files, "");
    std::thread::sleep(Duration::from_secs(5));
    let before = setup.daemon().cpu_seconds();
    std::thread::sleep(Duration::from_secs(60));
    let percent = (setup.daemon().cpu_seconds() - before) / 60.0 * 100.0;
    println!("{files} idle files take {percent:.2}% of a core, and at most {:.1} MiB", setup.daemon().peak_mib());
}
