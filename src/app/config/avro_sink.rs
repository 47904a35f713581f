//! The keys of the Avro sink.

use std::time::Duration;

use super::input::Context;
use super::section::{POSITIVE, Section, to_seconds};
use super::{listening, tls_keys};
use crate::net::rpc::call::MAX_EVENTS;
use crate::net::rpc::client::Destination;
use crate::sink::avro::Settings;

pub fn read(section: &Section, context: &Context) -> Option<Settings> {
    section.accept("maxIoWorkers");
    let timeout =
        |key| Duration::from_millis(section.lenient_number(key, 1000..=i32::MAX.into()).unwrap_or(20_000) as u64);
    let connect_timeout = timeout("connect-timeout");
    let request_timeout = timeout("request-timeout");
    let level = section.lenient_number("compression-level", 0..=9).unwrap_or(6) as u32;
    let deflate_level = listening::deflates(section).then_some(level);
    let tls = tls_keys::of_sink(section, context);
    let batch_size = section.lenient_number("batch-size", POSITIVE).unwrap_or(100).min(MAX_EVENTS.into()) as u32;
    let reconnect_after = Some(section.seconds("reset-connection-interval", 0, 0)).filter(|age| !age.is_zero());
    let resend_elsewhere_after = section.number("resend-elsewhere-after", 0..=i64::MAX).map(to_seconds);

    let host = section.required("hostname", "collector1");
    let port = section.required("port", "4141").and_then(|_| section.number("port", 1..=65_535));
    let destination = Destination {
        host: host?.to_owned(),
        port: port? as u16,
        deflate_level,
        tls,
        connect_timeout,
        request_timeout,
    };
    Some(Settings { destination, batch_size, reconnect_after, resend_elsewhere_after })
}
