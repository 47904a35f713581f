//! The TAILDIR source, on real files.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::support::collector::Collector;
use crate::support::{Daemon, append, numbered_lines, output, wait_for};
use crate::{configure_source, finished, wait_for_accepted, wait_for_fault};

const TAIL: &str = "r.type=TAILDIR; r.filegroups=f; r.filegroups.f=logs/app.log; r.positionFile=positions.json;";

fn following(settings: &str) -> Collector {
    let mut collector = Collector::new();
    fs::create_dir(collector.path("logs")).unwrap();
    configure_source(&collector, &format!("{TAIL}{settings}"));
    collector.start();
    wait_for("the first look", || collector.path("positions.json").exists());
    collector
}

fn rotate(collector: &Collector, options: &str) {
    let [log, rotated] = ["logs/app.log", "logs/app.log.1"].map(|name| collector.path(name));
    for ending in ["", ".gz"] {
        let _ = fs::rename(
            collector.path(&format!("logs/app.log.1{ending}")),
            collector.path(&format!("logs/app.log.2{ending}")),
        );
    }
    if options.contains("copy") {
        fs::copy(&log, &rotated).unwrap();
        fs::write(&log, "").unwrap();
    } else {
        fs::rename(&log, &rotated).unwrap();
    }
    if options.contains("gzip") {
        output(Command::new("gzip").arg(&rotated));
    }
}

#[test]
fn lines_that_are_rotated_twice_while_millpond_is_down_are_taken_once_and_in_order() {
    for options in ["rename", "copy", "rename gzip", "copy gzip"] {
        for pattern in ["app.log", "app.log.*"] {
            let mut collector = following(&format!("r.filegroups.f=logs/{pattern}"));
            let log = collector.path("logs/app.log");
            append(&log, numbered_lines(0..1000));
            wait_for_accepted(&collector, 1000);
            collector.kill();
            for lines in [1000..2000, 2000..3000] {
                // Files are told apart by their times, which the kernel takes from a coarse clock.
                std::thread::sleep(std::time::Duration::from_millis(20));
                append(&log, numbered_lines(lines));
                rotate(&collector, options);
            }
            append(&log, numbered_lines(3000..4000));
            collector.start();
            wait_for_accepted(&collector, 3000);
            assert!(collector.run("status --check").contains("nothing needs a person"));
            collector.drain();
            assert!(finished(&collector, "out") == numbered_lines(0..4000), "{options}, {pattern}");
        }
    }
}

#[test]
fn logs_that_are_compressed_while_millpond_is_frozen_are_taken_once() {
    for options in ["rename gzip", "copy gzip"] {
        for pattern in ["app.log", "app.log.*"] {
            // With 0, the log is followed, and nothing of it has been read.
            for read in [0, 1000] {
                let mut collector = following(&format!("r.filegroups.f=logs/{pattern}"));
                let log = collector.path("logs/app.log");
                append(&log, numbered_lines(0..read));
                wait_for("the file", || collector.metric("source_files") == 1.0);
                wait_for_accepted(&collector, read as usize);
                collector.freeze();
                for lines in [read..2000, 2000..3000] {
                    std::thread::sleep(std::time::Duration::from_millis(20));
                    append(&log, numbered_lines(lines));
                    rotate(&collector, options);
                }
                append(&log, numbered_lines(3000..4000));
                collector.signal(Signal::CONT);
                wait_for_accepted(&collector, 4000);
                collector.kill();
                collector.start();
                collector.drain();
                assert!(sorted_numbers(&collector) == Vec::from_iter(0..4000), "{options}, {pattern}, {read}");
            }
        }
    }
}

fn sorted_numbers(collector: &Collector) -> Vec<u64> {
    let mut numbers: Vec<_> = finished(collector, "out").lines().map(|line| line.parse().unwrap()).collect();
    numbers.sort_unstable();
    numbers
}

#[test]
fn logs_that_are_rotated_into_a_directory_below_during_a_stop_are_taken_once() {
    for (how, compresses) in [("mv", false), ("mv", true), ("cp", false), ("cp", true)] {
        let mut collector = following("");
        let log = collector.path("logs/app.log");
        fs::create_dir(collector.path("logs/old")).unwrap();
        append(&log, numbered_lines(0..1000));
        wait_for_accepted(&collector, 1000);
        collector.stop();
        for round in 1..4 {
            std::thread::sleep(std::time::Duration::from_millis(20));
            append(&log, numbered_lines(round * 1000..round * 1000 + 1000));
            let rotated = collector.path(&format!("logs/old/app.log.{}", 4 - round));
            output(Command::new(how).arg(&log).arg(&rotated));
            fs::write(&log, "").unwrap();
            if compresses {
                output(Command::new("gzip").arg(&rotated));
            }
        }
        append(&log, numbered_lines(4000..5000));
        collector.start();
        collector.drain();
        assert!(sorted_numbers(&collector) == Vec::from_iter(0..5000), "{how}, {compresses}");
    }
}

#[test]
fn a_log_that_is_copied_and_deleted_during_a_stop_goes_on_in_its_copy() {
    let mut collector = following("");
    let log = collector.path("logs/app.log");
    append(&log, numbered_lines(0..1000));
    wait_for_accepted(&collector, 1000);
    collector.stop();
    append(&log, numbered_lines(1000..2000));
    fs::copy(&log, collector.path("logs/app.log.1")).unwrap();
    fs::remove_file(&log).unwrap();
    append(&log, numbered_lines(2000..3000));
    collector.start();
    collector.drain();
    assert!(finished(&collector, "out") == numbered_lines(0..3000));
}

#[test]
fn only_a_longer_copy_in_the_place_of_a_log_continues_it() {
    let mut collector = following("r.filegroups.f=logs/.*");
    let replace = |collector: &Collector, text: &str| {
        let draft = collector.path("logs/.app.log.x7Yz0Q");
        fs::write(&draft, text).unwrap();
        // A source that took the draft for a log would read it meanwhile.
        std::thread::sleep(std::time::Duration::from_millis(200));
        fs::rename(draft, collector.path("logs/app.log")).unwrap();
    };
    append(&collector.path("logs/app.log"), numbered_lines(0..1000) + "10");
    wait_for_accepted(&collector, 1000);
    replace(&collector, &numbered_lines(0..2000));
    wait_for_accepted(&collector, 2000);
    collector.kill();
    replace(&collector, &numbered_lines(0..3000));
    collector.start();
    wait_for_accepted(&collector, 1000);

    replace(&collector, &numbered_lines(0..3000));
    wait_for_accepted(&collector, 4000);
    let other_log = numbered_lines(0..1000) + &numbered_lines(3000..6000);
    replace(&collector, &other_log);
    wait_for_accepted(&collector, 8000);
    assert!(collector.run("status --check").contains("nothing needs a person"));
    collector.drain();
    assert!(finished(&collector, "out") == numbered_lines(0..3000).repeat(2) + &other_log);
}

#[test]
fn a_new_log_with_the_same_long_heading_is_no_copy_of_the_rotated_one() {
    let mut collector = following("");
    let log = collector.path("logs/app.log");
    let heading = "column,".repeat(300) + "\n";
    append(&log, &heading);
    wait_for_accepted(&collector, 1);
    collector.stop();
    append(&log, "old\n");
    rotate(&collector, "rename gzip");
    append(&log, format!("{heading}new\n"));
    collector.start();
    collector.drain();
    assert!(finished(&collector, "out") == format!("{heading}old\n{heading}new\n"));
}

#[test]
fn a_new_log_that_is_compressed_during_a_stop_is_taken_once() {
    let mut collector = following("r.filegroups.f=logs/.*[.]log");
    append(&collector.path("logs/monday.log"), numbered_lines(0..1000));
    wait_for_accepted(&collector, 1000);
    collector.stop();
    append(&collector.path("logs/tuesday.log"), numbered_lines(1000..2000));
    output(Command::new("gzip").args(["monday.log", "tuesday.log"]).current_dir(collector.path("logs")));
    for _ in 0..2 {
        collector.start();
        collector.drain();
        assert!(sorted_numbers(&collector) == Vec::from_iter(0..2000));
    }
}

#[test]
fn a_log_that_is_truncated_without_a_copy_during_a_stop_is_reported() {
    let mut collector = following("");
    append(&collector.path("logs/app.log"), "read\n");
    wait_for_accepted(&collector, 1);
    collector.stop();
    fs::write(collector.path("logs/app.log"), "new\n").unwrap();
    collector.start();
    assert!(wait_for_fault(&collector, "LINES LOST").contains("was truncated while Millpond was stopped"));
}

#[test]
fn a_log_that_is_rotated_out_of_sight_during_a_stop_is_reported() {
    let mut collector = following("");
    let log = collector.path("logs/app.log");
    append(&log, "read\n");
    wait_for_accepted(&collector, 1);
    collector.stop();
    append(&log, "unread\n");
    fs::rename(&log, collector.path("elsewhere")).unwrap();
    append(&log, "new\n");
    collector.start();
    wait_for_fault(&collector, "LINES LOST");
}

#[test]
fn an_old_gzip_file_that_fits_the_pattern_may_be_deleted() {
    let mut collector = following("r.filegroups.f=logs/app.log.*");
    let old = collector.path("app.log.5.gz");
    fs::write(&old, b"\x1f\x8b old").unwrap();
    fs::File::open(&old).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    fs::rename(&old, collector.path("logs/app.log.5.gz")).unwrap();
    wait_for("the file", || collector.metric("source_files") == 1.0);
    fs::remove_file(collector.path("logs/app.log.5.gz")).unwrap();
    wait_for("its end", || collector.metric("source_files") == 0.0);
    assert!(collector.run("status --check").contains("nothing needs a person"));
    collector.drain();
}

#[test]
fn flumes_positions_wait_for_a_directory_that_is_not_mounted_yet() {
    use std::os::unix::fs::MetadataExt;
    let mut collector = Collector::new();
    fs::create_dir(collector.path("disk")).unwrap();
    append(&collector.path("disk/app.log"), "old\nnew\n");
    let inode = collector.path("disk/app.log").metadata().unwrap().ino();
    let positions = serde_json::json!([{"inode": inode, "pos": 4, "file": collector.path("logs/app.log")}]);
    fs::write(collector.path("positions.json"), positions.to_string()).unwrap();
    configure_source(&collector, TAIL);
    collector.start();
    wait_for_fault(&collector, "DIRECTORY FAILS");
    collector.stop();
    collector.start();
    wait_for_fault(&collector, "DIRECTORY FAILS");
    fs::rename(collector.path("disk"), collector.path("logs")).unwrap();
    wait_for("the disk", || collector.metric("faults") == 0.0);
    collector.drain();
    assert_eq!(finished(&collector, "out"), "new\n");
}

#[test]
fn a_drain_takes_all_that_the_files_held_when_it_began() {
    let mut collector = following("c.capacity=1");
    append(&collector.path("logs/app.log"), numbered_lines(0..1_000_000));
    collector.drain();
    assert!(finished(&collector, "out") == numbered_lines(0..1_000_000));
}

/// A batch has the lines of at most 128 files, so some of these logs always wait for their turn.
#[test]
fn a_drain_ends_although_many_logs_never_rest() {
    let mut collector = following("r.filegroups.f=logs/.*log");
    let logs = Vec::from_iter((0..400).map(|number| collector.path(&format!("logs/app{number}.log"))));
    let write_to_each = |line: &str| logs.iter().for_each(|log| append(log, line));
    write_to_each("early\n");
    wait_for_accepted(&collector, logs.len());

    while collector.metric("source_accepted_events_total") < 10.0 * logs.len() as f64 {
        write_to_each("late\n");
    }
    let mut drain = Daemon::start(&mut collector.command("drain"), &collector.path("drain.log"));
    let deadline = Instant::now() + Duration::from_secs(240);
    while drain.exited().is_none() {
        assert!(Instant::now() < deadline, "the drain does not end");
        write_to_each("late\n");
    }
    assert!(drain.wait().success() && collector.wait().success());
    assert_eq!(finished(&collector, "out").matches("early\n").count(), logs.len());
}

#[test]
fn a_drain_fails_while_a_last_line_waits_for_its_end() {
    let mut collector = following("");
    append(&collector.path("logs/app.log"), "first\nsecond");
    let said = crate::failure(&collector, "drain");
    assert!(said.contains("the last line has no LF in") && said.contains("logs/app.log"), "{said}");
    assert!(collector.wait().success());
    append(&collector.path("logs/app.log"), "\n");
    collector.start();
    collector.drain();
    assert_eq!(finished(&collector, "out"), "first\nsecond\n");
}

#[test]
fn a_source_keeps_its_place_when_it_gets_another_channel_or_name() {
    let mut collector = following("");
    let log = collector.path("logs/app.log");
    append(&log, "0\n");
    wait_for_accepted(&collector, 1);
    configure_source(&collector, &format!("{TAIL} c.type=file; c.dataDirs=data"));
    collector.signal(Signal::HUP);
    wait_for("the reload", || collector.metric("config_reloads_total") == 1.0);
    append(&log, "1\n");
    wait_for_accepted(&collector, 2);
    collector.kill();

    fs::remove_file(collector.path("positions.json")).unwrap();
    configure_source(&collector, &format!("{TAIL} c.type=file; c.dataDirs=other"));
    append(&log, "2\n");
    collector.start();
    wait_for_accepted(&collector, 1);
    collector.stop();

    let text = fs::read_to_string(collector.path("flume.conf")).unwrap();
    fs::write(
        collector.path("flume.conf"),
        text.replace("sources.r.", "sources.r2.").replace("sources = r", "sources = r2"),
    )
    .unwrap();
    append(&log, "3\n");
    collector.start();
    wait_for_accepted(&collector, 1);
    collector.drain();
    let mut lines: Vec<_> = finished(&collector, "out").lines().map(str::to_owned).collect();
    lines.sort();
    assert_eq!(lines, ["0", "1", "2", "3"]);
}

#[test]
fn odd_lines_are_whole_and_a_file_that_has_none_is_named() {
    let mut collector = following("r.filegroups.f=logs/.*; r.idleTimeout=1500");
    let long = "x".repeat(3 << 20);
    append(&collector.path("logs/a"), format!("\u{feff}first\r\n\n{long}\nunfinished"));
    append(&collector.path("logs/utf-16"), b"\xff\xfea\0\n\0");
    wait_for_accepted(&collector, 4);
    append(&collector.path("logs/a"), "\nlast\n");
    wait_for_accepted(&collector, 5);
    assert!(wait_for_fault(&collector, "FILE SET ASIDE").contains("logs/utf-16 is UTF-16"));

    // A writer without O_APPEND leaves a hole after a truncation.
    let file = fs::File::create(collector.path("logs/a")).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, b"behind the hole\n", 4 << 20).unwrap();
    wait_for_accepted(&collector, 6);
    assert!(crate::failure(&collector, "drain").contains("logs/utf-16"));
    assert!(collector.wait().success());
    assert!(finished(&collector, "out") == format!("first\n\n{long}\nunfinished\nlast\nbehind the hole\n"));
}

#[test]
fn a_busy_file_starves_no_other() {
    let mut collector = Collector::new();
    fs::create_dir(collector.path("logs")).unwrap();
    append(&collector.path("logs/a"), numbered_lines(0..500_000));
    append(&collector.path("logs/b"), "quiet\n");
    configure_source(&collector, &format!("{TAIL} r.filegroups.f=logs/.*"));
    collector.start();
    wait_for_accepted(&collector, 500_001);
    collector.drain();
    assert!(finished(&collector, "out").lines().position(|line| line == "quiet").unwrap() < 200_000);
}

#[test]
fn a_damaged_position_file_is_not_taken_for_an_empty_one() {
    let mut collector = Collector::new();
    fs::create_dir(collector.path("logs")).unwrap();
    append(&collector.path("logs/app.log"), "sent by Flume\n");
    append(&collector.path("positions.json"), r#"[{"inode":1,"pos"#);
    configure_source(&collector, TAIL);
    collector.start();
    assert!(wait_for_fault(&collector, "NOT READY").contains("cannot take over"));
    assert_eq!(collector.metric("source_accepted_events_total"), 0.0);
}
