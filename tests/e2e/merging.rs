use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use crate::support::collector::Collector;
use crate::support::mock_s3::{MockS3, Quirk};
use crate::support::sender::{event, send};
use crate::support::{files_in, usual, wait_for};
use crate::{configure, failure, running, wait_for_fault, write};

const DAILY: &str = "k.hdfs.path=file:out/%Y%m%d;";
pub const MARKING: &str = "k.partition.manifest=_manifest.json; k.partition.marker=_SUCCESS; k.partition.delay=0
                           k.partition.quiet=1; k.partition.lateRollInterval=1;";
const TIME: (&str, &str) = ("timestamp", "1709622489123");
const DAY: &str = "out/20240305";

fn names_in(dir: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        dir.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn manifest(collector: &Collector) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(collector.path(DAY).join("_manifest.json")).unwrap()).unwrap()
}

/// Each file has one line, which is its number. Returns all lines.
fn flume_has_left(collector: &Collector, directory: &str, files: u64) -> String {
    std::fs::create_dir_all(collector.path(directory)).unwrap();
    let line = |number: u64| {
        write(collector, &format!("{directory}/FlumeData.{}", 1_709_622_489_000 + number), &format!("{number}\n"));
        format!("{number}\n")
    };
    (0..files).map(line).collect()
}

#[test]
fn a_collector_merges_before_the_marker_and_the_command_merges_what_comes_late() {
    let collector = running("memory", &format!("{DAILY} {MARKING} k.hdfs.rollCount=2; k.partition.merge=true"));
    let lines = |text: &str| text.split(' ').map(|body| event(&[TIME], body)).collect::<Vec<_>>();
    send(collector.port, &lines("a b\nb c d e"));
    wait_for("the marker", || collector.path(DAY).join("_SUCCESS").exists());
    let files = manifest(&collector)["files"].clone();
    assert!(files.as_array().unwrap().len() == 1 && files[0]["events"] == 5, "{files}");
    assert_eq!(names_in(&collector.path(DAY)).len(), 3);
    assert!(collector.run("status").contains("merged here: 3 files into 1, in 1 directories"));
    assert_eq!(collector.metric("partition_merge_saved_files_total"), 2.0);

    send(collector.port, &lines("f g h"));
    wait_for("the late files", || manifest(&collector)["events"] == 8);
    let mut plan = String::new();
    wait_for("the collector to be done", || {
        plan = collector.run("merge out -f flume.conf");
        !plan.contains("is skipped") && !plan.contains("is left")
    });
    assert!(plan.contains("20240305: 3 files become 1") && plan.contains("count its events twice"), "{plan}");
    assert_eq!(names_in(&collector.path(DAY)).len(), 5);
    collector.run("merge out -f flume.conf --apply");
    let merged = manifest(&collector);
    assert_eq!([&merged["events"], &merged["late_events"], &merged["files"][0]["events"]], [8, 3, 8]);
    assert_eq!(merged["gone_files"], serde_json::json!([]));
    assert_eq!(collector.run("cat out"), "a\nb\nb\nc\nd\ne\nf\ng\nh\n");
    collector.run("verify out");
    assert!(collector.run("partitions -f flume.conf --last 2000").contains("merging has saved 4 files"));
}

#[test]
fn the_command_leaves_what_it_must_not_touch() {
    let collector = Collector::new();
    configure(&collector, "memory", DAILY);
    let lines = flume_has_left(&collector, DAY, 3);
    let others =
        [("FlumeData.1709622489500", "torn"), ("FlumeData.1709622489501", "\u{feff}x\n"), ("000000_0", "ORC\n")];
    for (name, text) in others {
        write(&collector, &format!("{DAY}/{name}"), text);
    }
    flume_has_left(&collector, "out/20240303", 0);
    let strangers = [
        "export.170962248900#.csv",
        "FlumeData.170962248900#._COPYING_",
        "report.170962248900#",
        "FlumeData.170962248900#",
    ];
    for number in ["1", "2"] {
        for name in strangers {
            write(&collector, &format!("out/20240303/{}", name.replace('#', number)), "a,b\n");
        }
        let private = collector.path(&format!("out/20240303/FlumeData.170962248900{number}"));
        std::fs::set_permissions(private, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    }
    flume_has_left(&collector, "out/20240306", 2);
    write(&collector, "out/20240306/FlumeData.1709622489999.tmp", "in use\n");
    let today = chrono::Utc::now().format("out/%Y%m%d").to_string();
    flume_has_left(&collector, &today, 2);

    let said = collector.run("merge out -f flume.conf --apply");
    for words in [
        "489999.tmp is in use",
        "its period lasts until",
        "489500 is left alone: its last line",
        "489501 is left alone",
        "20240303 keeps 6 files",
        "489002 is left alone: it has the mode 600",
    ] {
        assert!(said.contains(words), "{said}");
    }
    let names = names_in(&collector.path(DAY));
    assert!(names.len() == 4 && names[1].starts_with("FlumeData.1709622489000.merged-"), "{names:?}");
    assert_eq!(std::fs::read_to_string(collector.path(DAY).join(&names[1])).unwrap(), lines);
    let files_in = |directory| names_in(&collector.path(directory)).len();
    assert_eq!(["out/20240303", "out/20240306", &today].map(files_in), [8, 3, 2]);
    assert!(failure(&collector, "merge elsewhere -f flume.conf").contains("no directory at or below"));
}

#[test]
fn the_command_can_be_killed_at_any_time_and_run_again() {
    let seed = fastrand::u64(..);
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let collector = Collector::new();
    configure(&collector, "memory", &format!("{DAILY} {MARKING}"));
    let days = Vec::from_iter((10..22).map(|day| format!("out/202403{day}")));
    let lines: String = days.iter().map(|day| flume_has_left(&collector, day, 25)).collect();
    collector.run("mark out -f flume.conf --again");
    for day in days.iter().step_by(2) {
        let mut merge = collector.command("merge out -f flume.conf --apply").stdout(Stdio::null()).spawn().unwrap();
        while names_in(&collector.path(day)).len() == 27 && merge.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        std::thread::sleep(Duration::from_millis(random.u64(..80)));
        merge.kill().unwrap();
        merge.wait().unwrap();
    }
    collector.run("merge out -f flume.conf --apply");
    assert_eq!(collector.run("cat out"), lines);
    assert_eq!(collector.run("verify --deep out").matches(": 25 events\n").count(), days.len());
    for day in &days {
        assert_eq!(files_in(&collector.path(day)).len(), 3, "{:?}", names_in(&collector.path(day)));
    }
}

#[test]
fn files_that_are_too_large_for_memory_are_merged_too() {
    let collector = Collector::new();
    configure(&collector, "memory", &format!("{DAILY} k.partition.mergeSize=20MiB"));
    std::fs::create_dir_all(collector.path(DAY)).unwrap();
    let sizes = BTreeMap::from([("1", 9), ("2", 9), ("3", 9), ("4", 1), ("5", 10)]);
    for (digit, mib) in &sizes {
        let line = format!("{}\n", digit.repeat(1023));
        write(&collector, &format!("{DAY}/FlumeData.170962248900{digit}"), &line.repeat(mib << 10));
    }
    let before = collector.run("cat out");
    collector.run("merge out -f flume.conf --apply");
    let mib: Vec<_> = files_in(&collector.path(DAY)).iter().map(|path| path.metadata().unwrap().len() >> 20).collect();
    assert!(mib == [18, 10, 10] && collector.run("cat out") == before, "{mib:?}");
}

#[test]
fn nothing_is_merged_on_a_server_without_conditional_puts() {
    let s3 = MockS3::up(&[Quirk::IgnoresConditions]);
    let mut collector = s3.collector("fs.s3a.access.key=key fs.s3a.secret.key=secret");
    let keys = format!("{MARKING} k.hdfs.rollCount=1; k.partition.merge=true");
    collector.configure(&(usual(collector.port, "memory", "s3a://lab/t/%Y%m%d") + &keys));
    let check = failure(&collector, "check -f flume.conf --connect");
    assert!(check.contains("no conditional PUT"), "{check}");
    collector.start();
    send(collector.port, &[event(&[TIME], "a"), event(&[TIME], "b")]);
    wait_for_fault(&collector, "NO MERGING");
    collector.wait_for_log("a partition is complete");
    collector.drain();
    assert_eq!(s3.keys().iter().filter(|key| key.contains("FlumeData")).count(), 2);
}
