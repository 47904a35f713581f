use std::io::Write;

use crate::support::collector::Collector;
use crate::support::sender::{event, send};
use crate::support::{files_in, repository};
use crate::{configure, failure, running};

#[test]
fn check_shows_all_faults_at_their_lines_and_the_flow() {
    let collector = Collector::new();
    configure(&collector, "memory", "k.rollInterval=3600");
    let text = collector.run("check -f flume.conf --connect");
    assert!(
        ["Did you mean a1.sinks.k.hdfs.rollInterval?", "/out/<b>/FlumeData.", "journal in", "can write to"]
            .iter()
            .all(|words| text.contains(words)),
        "{text}"
    );
    assert_eq!(files_in(collector.home.path()), [collector.path("flume.conf")]);
    configure(&collector, "disk", "r.port=x");
    let json: serde_json::Value = serde_json::from_str(&failure(&collector, "check -f flume.conf --json")).unwrap();
    let errors = json["findings"].as_array().unwrap().iter().filter(|finding| finding["severity"] == "error");
    assert_eq!(
        errors.map(|finding| finding["text"].as_str().unwrap()).collect::<Vec<_>>(),
        ["a1.channels.c.type=disk", "a1.sources.r.port=x"]
    );
    assert!(
        failure(&collector, "agent -f flume.conf").contains("flume.conf:8: Millpond has no channel of type `disk`")
    );
}

#[test]
fn the_examples_and_the_built_in_configuration_have_no_errors() {
    let collector = Collector::new();
    let examples = files_in(&repository("examples"))
        .into_iter()
        .filter(|path| path.extension().is_some_and(|extension| extension == "conf"));
    for path in examples.chain([repository("src/app/agent/built_in.conf"), repository("docker/millpond.conf")]) {
        let checked = collector.command("check -f").arg(&path).current_dir(path.parent().unwrap()).output().unwrap();
        let text = String::from_utf8(checked.stdout).unwrap();
        let is_refused = text.contains("KafkaSource") && !cfg!(feature = "kafka");
        let verdict = if is_refused { "--features kafka" } else { "0 error(s)" };
        assert!(
            text.contains(verdict) && !text.contains("no effect") && checked.status.success() != is_refused,
            "{text}"
        );
    }
    assert!(collector.run("completions bash").contains("--conf-file"));
}

#[test]
fn recover_plans_first_and_then_cuts_and_renames_without_overwriting() {
    let collector = Collector::new();
    let mut member = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    member.write_all(b"zipped\n").unwrap();
    let member = member.finish().unwrap();
    let damaged = [&member[..], b"not gzip at all", &member].concat();
    let files: [(&str, &[u8]); 7] = [
        ("A.1709622489124.tmp", b"whole\ntor"),
        ("A.1709622489124", b"other\n"),
        ("B.1709622489124.gz.tmp", &[&member, &member[..20]].concat()),
        ("C.1709622489124.tmp", b""),
        ("D.1709622489124.7f3a9c01.tmp", b"ours\n"),
        ("E.1709622489124.0000beef.tmp", b"alive\n"),
        ("F.1709622489124.gz.tmp", &damaged),
    ];
    std::fs::create_dir(collector.path("d")).unwrap();
    files.iter().for_each(|(name, bytes)| std::fs::write(collector.path("d").join(name), bytes).unwrap());
    let names = || {
        files_in(&collector.path("d"))
            .iter()
            .map(|path| path.file_name().unwrap().to_string_lossy().replace("170962248912", ""))
            .collect::<Vec<_>>()
            .join(" ")
    };
    let before = names();
    assert!(
        collector.run("recover d --apply").contains("6 file(s) stay in use")
            && collector.run("recover d --older-than 0").contains("plan for 4 file(s)")
    );
    assert_eq!(names(), before);
    assert!(
        failure(&collector, "recover d --older-than 0s --apply --journal 7f3a9c01").contains("more than a torn end")
    );
    assert_eq!(std::fs::read(collector.path("d/.millpond-torn.A.1709622489124")).unwrap(), b"tor");
    assert_eq!(names(), ".millpond-torn.A.4 .millpond-torn.B.4.gz A.4 A.5 B.4.gz D.4 E.4.0000beef.tmp F.4.gz.tmp");
    assert_eq!(std::fs::read(collector.path("d/F.1709622489124.gz.tmp")).unwrap(), damaged);
    assert!(failure(&collector, "cat d").starts_with("other\nwhole\nzipped\nours\nalive\nzipped\nmillpond: "));
}

#[test]
fn recover_cuts_no_whole_record_and_touches_no_file_of_others() {
    let collector = Collector::new();
    let snappy = b"\0\0\0\x04\0\0\0\x06\x04\x0ca\nb\n";
    let files: [(&str, &[u8]); 7] = [
        ("snappy.1709622489124.log.tmp", snappy),
        ("binary.1709622489124.tmp", b"\0\x01\n\x02"),
        ("a.lz4.1709622489124.tmp", b"text\n"),
        ("open.1709622489124.tmp", b"being\nwrit"),
        ("_F.1709622489124.tmp", b"one\ntwo"),
        ("report.parquet.tmp", b"a\nb"),
        ("_SUCCESS", b""),
    ];
    let path = |name: &str| collector.path("d").join(name);
    std::fs::create_dir(path("")).unwrap();
    files.iter().for_each(|(name, bytes)| std::fs::write(path(name), bytes).unwrap());
    let _writer = std::fs::File::open(path(files[3].0)).unwrap();
    let text = collector.run("recover d --older-than 0 --apply");
    assert!(text.contains("--in-use-prefix") && text.contains("3 file(s) are recovered, and 2 stay"), "{text}");
    collector.run("recover d --older-than 0 --apply --in-use-prefix _ --no-cut");
    collector.run("recover d --older-than 0 --apply --in-use-prefix _ --in-use-suffix=");
    let names = [
        "snappy.1709622489124.log",
        "binary.1709622489124",
        "a.lz4.1709622489124",
        files[3].0,
        "F.1709622489124",
        files[5].0,
        files[6].0,
    ];
    names
        .iter()
        .zip(files)
        .for_each(|(name, (_, bytes))| assert_eq!(std::fs::read(path(name)).unwrap(), bytes, "{name}"));
    assert_eq!(collector.run("cat d/snappy.1709622489124.log"), "a\nb\n");
}

#[test]
fn recover_leaves_a_live_writer_alone() {
    let collector = running("memory", "");
    send(collector.port, &[event(&[], "x")]);
    collector.wait_until_delivered();
    let status: serde_json::Value = serde_json::from_str(&collector.run("status --json")).unwrap();
    assert!(
        collector
            .run(&format!(
                "recover out --older-than 0 --apply --journal {}",
                status["channels"][0]["journal"].as_str().unwrap()
            ))
            .contains("its writer is alive")
    );
}

#[test]
fn send_takes_a_directory_and_names_what_goes_wrong() {
    let mut collector = running("memory", "");
    std::fs::create_dir(collector.path("spool")).unwrap();
    ["a", "b"].iter().for_each(|name| std::fs::write(collector.path("spool").join(name), name).unwrap());
    let command = format!("send -p {} --dirname spool", collector.port);
    (0..2).for_each(|_| drop(collector.run(&command)));
    assert!(
        failure(&collector, &format!("send -p {} --rejects flume.conf", collector.port))
            .contains("line 1 of flume.conf is no rejected event")
    );
    collector.drain();
    assert_eq!(collector.run("cat out"), "a\nb\n");
    assert!(
        failure(&collector, &command).contains("Is the collector running")
            && failure(&collector, "status").contains("no agent runs")
    );
}
