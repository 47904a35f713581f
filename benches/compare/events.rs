//! The events of a workload: the lines of a web server's log, as text or as JSON.

use crate::support::now_ms;
use crate::support::sender::{Event, event};
use crate::workloads::{Time, Workload};

pub const COLUMNS: &str =
    "ip string, method string, path string, status int, ts bigint, bytes int, request string, agent string";

/// Senders repeat these batches.
pub fn batches(workload: Workload) -> impl Iterator<Item = Vec<Event>> {
    let mut random = fastrand::Rng::with_seed(1);
    let now = now_ms();
    let count = (workload.distinct_bytes / workload.batch / workload.event_bytes).max(2);
    (0..count).map(move |_| (0..workload.batch).map(|index| one(workload, &mut random, now + index as i64)).collect())
}

fn one(workload: Workload, random: &mut fastrand::Rng, time: i64) -> Event {
    let mut body = line(random, time, workload.json).into_bytes();
    let bucket = format!("access{}", random.usize(..workload.buckets));
    if workload.json && workload.buckets > 1 {
        body.splice(1..1, format!(r#""shop":"{bucket}","#).into_bytes());
    }
    while body.len() < workload.event_bytes && !workload.json {
        body.extend(line(random, time, false).bytes());
    }
    body.resize(workload.event_bytes, b' ');
    if workload.json {
        body[workload.event_bytes - 2..].copy_from_slice(b"\"}");
    }
    let host = format!("web-{:02}", random.u8(..40));
    let time_header = if workload.time == Time::InHeader { "timestamp" } else { "offset" };
    event(&[("logtypename", &bucket), ("host", &host), (time_header, &time.to_string())], body)
}

/// About 280 bytes, and ending in free text.
fn line(random: &mut fastrand::Rng, time: i64, json: bool) -> String {
    let address = format!("10.{}.{}.{}", random.u8(..4), random.u8(..), random.u8(..));
    let page = random
        .choice(["catalog/item", "cart/add", "search/results", "account/orders", "static/images", "api/v2/prices"])
        .unwrap();
    let browser = random
        .choice([
            "Windows NT 10.0; Win64; x64",
            "Macintosh; Intel Mac OS X 10_15_7",
            "Linux; Android 14; Pixel 8",
            "X11; Linux x86_64",
        ])
        .unwrap();
    let item = random.u32(..1_000_000);
    let status = random.choice([200, 200, 200, 304, 404]).unwrap();
    let size = random.u32(..90_000);
    let request = random.u128(..);
    let agent = format!(
        "Mozilla/5.0 ({browser}) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/12{}.0.0.0 Safari/537.36 via edge proxy",
        random.u8(..9)
    );
    if json {
        format!(
            r#"{{"ip":"{address}","method":"GET","path":"/{page}/{item}","status":{status},"ts":{time},"bytes":{size},"request":"{request:032x}","agent":"{agent}"#
        )
    } else {
        let time = chrono::DateTime::from_timestamp_millis(time).unwrap().format("%d/%b/%Y:%H:%M:%S%.3f +0000");
        format!(
            r#"{address} - - [{time}] "GET /{page}/{item} HTTP/1.1" {status} {size} request={request:032x} "https://shop.example/" "{agent}""#
        )
    }
}
