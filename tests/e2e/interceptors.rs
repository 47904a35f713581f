//! `json`, `script`, and `millpond try`.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::collector::Collector;
use crate::support::sender::{event, send};
use crate::support::{files_in, output, repository, wait_for};
use crate::{SCRIPT, configure, failure, finished, write};

fn reports(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn each_recipe_does_its_job() {
    let collector = Collector::new();
    let run = |source: &str| {
        let mut command = collector.command(&format!("try -f recipes.conf --json --source {source} samples.jsonl"));
        reports(&output(command.current_dir(repository("examples/interceptors"))))
    };
    let routed = run("route");
    assert_eq!(routed[0]["events"][0]["channels"][0]["sinks"][0]["path"], "/tmp/recipes/tables/orders/FlumeData.*");
    assert_eq!(routed[1]["events"][0]["channels"][0]["channel"], "errors");
    assert!(routed[2]["rejected"].as_str().unwrap().starts_with("script route.rhai:2: it is not valid JSON"));
    let rewritten: Value = serde_json::from_str(run("rewrite")[0]["events"][0]["body"].as_str().unwrap()).unwrap();
    assert_eq!(["uid", "ip", "day"].map(|name| &rewritten[name]), ["7902699be42c", "10.1.2.0", "2024-03-05"]);
    let kept = run("drop")
        .into_iter()
        .map(|report| (report["events"].as_array().unwrap().len(), report["rejected"].is_null()));
    assert_eq!(Vec::from_iter(kept), [(1, true), (0, true), (0, true)]);
    let copied = run("copy");
    assert_eq!(copied[0]["events"][0]["headers"], json!({"table": "orders", "user": "7"}));
    assert_eq!(copied[1]["events"][0]["headers"], json!({"table": "ping"}));
    assert_eq!(copied[2]["rejected"], "json: the body is not a JSON object: it ends early");
    let pieces = run("split").remove(0)["events"].take();
    assert_eq!([&pieces[0]["body"], &pieces[1]["body"]], [r#"{"sku":"a","uid":7}"#, r#"{"sku":"b","uid":7}"#]);
    assert!(pieces[2].is_null() && files_in(collector.home.path()).is_empty());
}

#[test]
fn try_shows_rows_and_what_a_sink_rejects() {
    let collector = Collector::new();
    let keys = "k.hdfs.path=file:out/%Y%m%d; k.hdfs.fileType=Parquet; k.parquet.schemaURL=file:%{t}.txt
                r.interceptors=j e; r.interceptors.j.type=JSON; r.interceptors.j.onInvalid=Keep; r.interceptors.e.type=event_time; r.interceptors.e.jsonField=at";
    configure(&collector, "file", &keys.replace("file:%", &format!("file://{}/%", collector.home.path().display())));
    write(&collector, "clicks.txt", "id bigint, at timestamp");
    write(&collector, "lines", "\u{feff}{\"id\":1,\"at\":1709622489,\"more\":0}\r\n{\"id\":\"x\"}\r\n");
    let text = collector.run("try -f flume.conf lines --header t=clicks --now 2024-03-06T00:00:00Z");
    for words in [
        "out/20240305/FlumeData.*",
        r#"row {"id":1,"at":"2024-03-05T07:08:09"#,
        r#""_rest":"{\"more\":0}""#,
        "sink k rejects it: column id",
    ] {
        assert!(text.contains(words), "{words} in {text}");
    }
    assert!(collector.run("try -f flume.conf lines --header t=other").contains("rejects it: there is no schema"));
    assert_eq!(files_in(collector.home.path()).len(), 3);
}

#[test]
fn check_shows_a_fault_of_a_script_at_its_line_and_points_java_to_the_recipes() {
    let collector = Collector::new();
    configure(&collector, "file", SCRIPT);
    assert!(failure(&collector, "check -f flume.conf").contains("s.rhai: No such file"));
    write(&collector, "s.rhai", "\u{feff}// fine\r\nbody = bodi;\r\n");
    let text = failure(&collector, "check -f flume.conf");
    assert!(text.contains("s.rhai:2: error") && text.contains("2 | body = bodi;"), "{text}");
    configure(&collector, "file", "r.interceptors=s; r.interceptors.s.type=com.example.Etl$Builder");
    assert!(failure(&collector, "check -f flume.conf").contains("examples/interceptors"));
}

#[test]
fn a_script_rejects_an_event_as_it_arrived_and_is_reloaded() {
    let mut collector = Collector::new();
    let json = "r.interceptors=s j; r.interceptors.j.type=json; r.interceptors.j.headers=b=to";
    configure(&collector, "file", &format!("{SCRIPT}{json}"));
    write(&collector, "s.rhai", "while body == `loop` {} for part in body.split('|') { emit(part, #{}) } drop();");
    collector.start();
    let good = r#"{"to":"x"}|{"to":"y"}"#;
    let half = r#"{"to":"x"}|"#;
    send(collector.port, &[event(&[], "loop"), event(&[], good), event(&[("h", "v")], half)]);
    wait_for("the rejects", || collector.metric("sink_rejected_events_total") == 2.0);
    assert_eq!(
        ["emitted", "filtered"].map(|name| collector.metric(&format!("source_{name}_events_total"))),
        [2.0, 1.0]
    );
    assert_eq!(failure(&collector, "rejects --retry"), "channel c: 0 stored, 2 rejected again\n");

    write(&collector, "s.rhai", "body = to_json(#{to: `z`, was: body.len, h: headers.h})");
    let rejects = files_in(collector.home.path()).into_iter().find(|path| path.ends_with("rejects.jsonl")).unwrap();
    std::fs::rename(rejects, collector.path("again")).unwrap();
    assert_eq!(
        reports(&collector.run("try -f flume.conf --json --rejects again"))[1]["events"][0]["headers"]["b"],
        "z"
    );
    collector.signal(Signal::HUP);
    collector.wait_for_log("the configuration is reloaded");
    collector.run(&format!("send -p {} --rejects again", collector.port));
    collector.drain();
    let expected =
        [r#"{"to":"x"}"#, r#"{"to":"y"}"#, r#"{"h":null,"to":"z","was":4}"#, r#"{"h":"v","to":"z","was":11}"#];
    assert_eq!(Vec::from_iter(finished(&collector, "out").lines()), expected);
}
