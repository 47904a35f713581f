use crate::merging::MARKING;
use crate::support::collector::Collector;
use crate::support::sender::{event, send};
use crate::support::{now_ms, wait_for};
use crate::{configure, failure, reconfigure, running, write};

const HOURLY: &str = "k.hdfs.path=file:out/%{b}/ds=%Y%m%d/%H;";

#[test]
fn only_the_fleets_own_directories_expire() {
    let collector = running("memory", &format!("{HOURLY} {MARKING}"));
    let exists = |path: &str| collector.path("out").join(path).exists();
    for table in ["theirs", "flumes", "spark"] {
        std::fs::create_dir_all(collector.path(&format!("out/{table}/ds=20240301/07"))).unwrap();
        write(&collector, &format!("out/{table}/ds=20240301/07/part-0"), "x\n");
    }
    write(&collector, "out/theirs/ds=20240301/07/_SUCCESS", "");
    write(&collector, "out/spark/ds=20240301/07/_SUCCESS", "");
    let old = [event(&[("b", "ours"), ("timestamp", "1709622489123")], "old")];
    let recent = (now_ms() - 2 * 86_400_000).to_string();
    send(collector.port, &[old[0].clone(), event(&[("b", "recent"), ("timestamp", &recent)], "recent")]);
    wait_for("both markers", || collector.log().matches("a partition is complete").count() == 2);
    collector.run("mark out/flumes -f flume.conf");
    collector.run("mark out/spark -f flume.conf --adopt");
    // Another fleet's directory has a manifest. To merge its files is not to adopt it.
    let other = running(
        "memory",
        &format!("{HOURLY} {MARKING} k.hdfs.rollCount=1")
            .replace("file:out", &format!("file:{}", collector.path("elsewhere").display())),
    );
    send(other.port, &[0, 1].map(|_| event(&[("b", "others"), ("timestamp", "1709622489123")], "theirs")));
    other.wait_for_log("a partition is complete");
    std::fs::rename(collector.path("elsewhere/others"), collector.path("out/others")).unwrap();
    assert!(collector.run("merge out/others -f flume.conf --apply").contains("are merged into 1."));

    let keeping = format!("{HOURLY} {MARKING} k.partition.keep=90d");
    let preview = Collector::new();
    let absolute = keeping.replace("file:out", &format!("file:{}", collector.path("out").display()));
    configure(&preview, "memory", &absolute);
    let check = preview.run("check -f flume.conf --connect");
    assert!(check.contains("would now remove 3 directories") && check.contains("with 8 B in 3 files"), "{check}");
    assert!(check.contains("2 other expired directories stay") && exists("ours/ds=20240305/07"), "{check}");

    reconfigure(&collector, "memory", &keeping);
    wait_for("the removal", || collector.metric("partition_removed_directories_total") == 3.0);
    assert_eq!(
        ["ours", "ours/ds=20240305", "flumes/ds=20240301", "spark/ds=20240301"].map(exists),
        [true, false, false, false]
    );
    assert!(exists("theirs/ds=20240301/07/part-0") && collector.run("cat out/recent") == "recent\n");
    assert_eq!(collector.run("cat out/others"), "theirs\ntheirs\n");
    assert!(collector.run("status").contains("has deleted 3 directories"));

    send(collector.port, &old);
    wait_for("the reject", || collector.run("rejects").contains("its period has expired"));
    assert!(!exists("ours/ds=20240305"));
}

#[test]
fn keys_that_cannot_be_honoured_are_refused() {
    let collector = Collector::new();
    for (keys, words) in [
        ("k.partition.merge=true", "partition.merge needs a marker or a manifest"),
        ("k.partition.command=/bin/true; k.partition.merge=true", "without a marker or a manifest"),
        ("k.partition.keep=90d", "partition.keep needs a marker or a manifest"),
        ("k.partition.marker=_SUCCESS; k.partition.keep=3m", "`3m` is no such time"),
        ("k.partition.marker=_SUCCESS; k.partition.keep=90", "would expire before they are complete"),
        ("k.partition.marker=_SUCCESS; k.partition.keep=0", "is no such time"),
        ("k.partition.mergeSize=256", "is no such size"),
        ("k.partition.mergeSize=1.5G", "is no such size"),
    ] {
        configure(&collector, "memory", &format!("{HOURLY} {keys}"));
        let said = failure(&collector, "check -f flume.conf");
        assert!(said.contains(words), "{keys}: {said}");
    }
    configure(&collector, "memory", &format!("{HOURLY} {MARKING} k.partition.keep=365"));
    assert!(collector.run("check -f flume.conf").contains("Write 365d if you mean days"));
}
