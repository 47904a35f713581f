//! The types of sources, and the keys that all of them have.

use std::time::Duration;

use super::agent::Source;
use super::input::Context;
use super::section::{Section, is};
use super::{interceptors, kafka, listening, reading, selectors, way_out};
use crate::base::limits::INTERCEPTOR_TIME;
use crate::intake::batcher;
use crate::source::{self, Settings};

pub fn read(section: &Section, known_channels: &[String], context: &Context) -> Option<Source> {
    let Some(kind) = section.required("type", "avro") else {
        section.accept_all();
        return None;
    };
    let (interceptor_names, interceptors) = interceptors::read(section, context).into_iter().unzip();
    let time_limit = section.number("maxInterceptorMillis", 100..=3_600_000);
    let (channels, missing): (Vec<_>, Vec<_>) =
        section.list("channels").into_iter().map(str::to_owned).partition(|name| known_channels.contains(name));
    let selector = selectors::read(&section.child("selector"), &channels);
    let choices = format!("Name some of these, with blanks between: {}", known_channels.join(" "));
    if channels.is_empty() {
        section.error("channels", format!("{}.channels names no listed channel", section.prefix), choices);
    } else if !missing.is_empty() {
        section.warn("channels", format!("there is no channel {}", missing.join(" or ")), choices);
    }
    let settings = settings_of(section, kind, context)?;
    let batcher = batcher::Settings {
        source: section.name().to_owned(),
        reject_channels: (0..channels.len()).collect(),
        channels,
        interceptors,
        interceptor_names,
        time_limit: time_limit.map_or(INTERCEPTOR_TIME, |ms| Duration::from_millis(ms as u64)),
        selector: selector?,
        drops_unmatched: selectors::drops_unmatched(&section.child("selector")),
        orders_headers: false,
    };
    Some(Source { name: section.name().to_owned(), settings, batcher, is_channel: false })
}

fn settings_of(section: &Section, kind: &str, context: &Context) -> Option<Settings> {
    let is = |alias: &str, class: &str| is(kind, alias, &format!("source.{class}"));
    Some(match () {
        () if is("avro", "AvroSource") => Settings::Avro(listening::avro(section, context)?.into()),
        () if is("TAILDIR", "taildir.TaildirSource") => Settings::Tail(reading::taildir(section, context)?.into()),
        () if is("spooldir", "SpoolDirectorySource") => Settings::Spool(reading::spooldir(section, context)?.into()),
        () if is("exec", "ExecSource") => Settings::Exec(reading::exec(section)?.into()),
        () if is("http", "http.HTTPSource") => Settings::Http(listening::http(section, context)?.into()),
        () if is("netcat", "NetcatSource") => Settings::Tcp(listening::netcat(section, context)?.into()),
        () if is("netcatudp", "NetcatUdpSource") => Settings::Udp(listening::netcat_udp(section, context)?.into()),
        () if is("syslogtcp", "SyslogTcpSource") => Settings::Tcp(listening::syslog_tcp(section, context)?.into()),
        () if is("syslogudp", "SyslogUDPSource") => Settings::Udp(listening::syslog_udp(section, context)?.into()),
        () if is("multiport_syslogtcp", "MultiportSyslogTCPSource") => {
            Settings::Tcp(listening::multiport_syslog(section, context)?.into())
        }
        () if kind == kafka::SOURCE => Settings::Kafka(kafka::source(section, context)?.into()),
        () => {
            way_out::source(section, kind);
            return None;
        }
    })
}

/// The reading side of a Kafka channel. No other source has a dot in its name.
pub fn of_channel(channel: &str, settings: source::kafka::Settings) -> Source {
    let name = format!("{channel}.reader");
    let batcher = batcher::Settings::direct(name.clone(), channel);
    Source { name, settings: Settings::Kafka(settings.into()), batcher, is_channel: true }
}
