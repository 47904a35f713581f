//! The tables and the chart of `docs/reference/performance.md`.

use std::fmt::Write;

use crate::figures::Figures;
use crate::workloads::{Peer, Target, Workload};

pub struct Row {
    pub workload: Workload,
    pub rounds: Vec<Round>,
}

pub struct Round {
    pub ours: Figures,
    pub peer: Figures,
    /// The client library alone.
    pub limit: Option<Figures>,
}

struct Spread {
    median: f64,
    least: f64,
    most: f64,
}

impl Spread {
    fn text(&self, digits: usize) -> String {
        format!("{:.digits$} ({:.digits$}–{:.digits$})", self.median, self.least, self.most)
    }
}

impl Row {
    fn spread(&self, read: impl Fn(&Round) -> f64) -> Spread {
        let mut values: Vec<_> = self.rounds.iter().map(read).collect();
        values.sort_by(f64::total_cmp);
        let median = values[values.len() / 2].midpoint(values[(values.len() - 1) / 2]);
        Spread { median, least: values[0], most: values[values.len() - 1] }
    }

    /// Each round gives its own.
    fn ratio(&self, read: fn(&Figures) -> f64) -> Spread {
        self.spread(|round| read(&round.ours) / read(&round.peer))
    }

    fn ratio_to_limit(&self, read: fn(&Figures) -> f64) -> Spread {
        self.spread(|round| read(&round.ours) / read(&round.limit.unwrap()))
    }

    fn peer(&self) -> &'static str {
        match self.workload.peer {
            Peer::Flume => "Flume",
            Peer::OneBucket => "one bucket",
            Peer::TextFromKafka => "text from Kafka",
            Peer::Fdatasync => "`fdatasync`",
            Peer::DuckDb => "DuckDB",
            Peer::ObjectStore => "`object_store`",
        }
    }
}

fn rate(figures: &Figures) -> f64 {
    figures.events_a_second
}

fn cpu(figures: &Figures) -> f64 {
    figures.micros_an_event
}

/// One line of the table for each target.
pub fn targets(row: &Row) -> Vec<String> {
    let peer = row.peer();
    let buckets = row.workload.buckets as f64;
    let line = |target: &Target| {
        let (what, found, goal) = match *target {
            Target::Rate(goal) => (format!("Rate, times {peer}"), row.ratio(rate), goal),
            Target::Cpu(goal) => (format!("CPU, times {peer}"), row.ratio(cpu), goal),
            Target::Size(goal) => (format!("Size, times {peer}"), row.ratio(|own| own.stored_bytes_an_event), goal),
            Target::LimitRate(goal) => ("Rate, times the limit".into(), row.ratio_to_limit(rate), goal),
            Target::LimitCpu(goal) => ("CPU, times the limit".into(), row.ratio_to_limit(cpu), goal),
            Target::P99Ms(goal) => ("99% of replies, ms".into(), row.spread(|round| round.ours.p99_ms), goal),
            Target::PeakMib(goal) => ("Peak MiB".into(), row.spread(|round| round.ours.peak_mib), goal),
            Target::CallsASecond(goal) => {
                ("NameNode calls/s".into(), row.spread(|round| round.ours.calls_a_second), goal)
            }
            Target::FilesABucket(goal) => {
                ("Files a bucket".into(), row.spread(|round| round.ours.files / buckets), goal)
            }
        };
        let is_floor = matches!(target, Target::Rate(_) | Target::LimitRate(_));
        let verdict =
            if is_floor && found.median < goal || !is_floor && found.median > goal { ", **missed**" } else { "" };
        let digits = usize::from(goal < 50.0) + usize::from(goal < 2.0);
        format!("| {} | {what} | {} | {goal}{verdict} |", row.workload.title, found.text(digits))
    };
    row.workload.targets.iter().map(line).collect()
}

pub fn tables(rows: &[Row]) {
    println!("| Workload | Measure | Median (range) | Target |\n|---|---|--:|--:|");
    rows.iter().flat_map(targets).for_each(|line| println!("{line}"));
    println!(
        "\n| Workload | Thousand events/s | µs of CPU an event | Peak MiB | Peer | Its thousand events/s | Its µs |"
    );
    println!("|---|--:|--:|--:|---|--:|--:|");
    rows.iter().flat_map(figures).for_each(|line| println!("{line}"));
}

/// The lines of the second table.
pub fn figures(row: &Row) -> Vec<String> {
    let cells = |side: fn(&Round) -> Figures| {
        let thousands = row.spread(|round| rate(&side(round)) / 1000.0);
        format!("{} | {:.2}", thousands.text(0), row.spread(|round| cpu(&side(round))).median)
    };
    let title = row.workload.title;
    let peak = row.spread(|round| round.ours.peak_mib).median;
    let its_peak = row.spread(|round| round.peer.peak_mib).median;
    let peer = if row.workload.peer == Peer::Flume { format!("Flume, {its_peak:.0} MiB") } else { row.peer().into() };
    let mut lines = vec![format!(
        "| {title} | {} | {peak:.0} | {peer} | {} |",
        cells(|round| round.ours),
        cells(|round| round.peer)
    )];
    if row.rounds[0].limit.is_some() {
        let library = if row.workload.senders == 0 { "librdkafka" } else { "`hdfs-native`" };
        lines.push(format!("| | | | | {library} alone | {} |", cells(|round| round.limit.unwrap())));
    }
    lines
}

pub fn chart(rows: &[Row]) -> String {
    let rows: Vec<_> = rows.iter().filter(|row| row.workload.peer == Peer::Flume).collect();
    let ours = |row: &Row| row.spread(|round| rate(&round.ours)).median;
    let widest = rows.iter().map(|row| ours(row)).fold(1.0, f64::max);
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{}" font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>
<text x="240" y="22" font-weight="bold">Events a second into HDFS: <tspan fill="gray">Flume 1.11</tspan> and <tspan fill="teal">Millpond</tspan></text>"#,
        48 + rows.len() * 40
    );
    for (row, top) in rows.iter().zip((40..).step_by(40)) {
        write!(
            svg,
            "\n<text x=\"230\" y=\"{}\" text-anchor=\"end\">{}</text>",
            top + 19,
            row.workload.title.replace('`', "")
        )
        .unwrap();
        for (events, top, colour, more) in [
            (row.spread(|round| rate(&round.peer)).median, top, "gray", String::new()),
            (ours(row), top + 15, "teal", format!(" ({:.0}×)", row.ratio(rate).median)),
        ] {
            let width = events / widest * 400.0;
            let thousands = events / 1000.0;
            write!(svg, r#"<rect x="240" y="{top}" width="{width:.0}" height="14" fill="{colour}"/><text x="{:.0}" y="{}">{thousands:.0}k{more}</text>"#, width + 246.0, top + 12).unwrap();
        }
    }
    svg + "\n</svg>\n"
}
