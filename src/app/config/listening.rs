//! The keys of the sources that listen: Avro, HTTP, netcat and syslog.

use super::input::Context;
use super::section::{POSITIVE, Section};
use super::tls_keys;
use crate::base::event::charset::Charset;
use crate::base::limits::{LONGEST_LINE, LONGEST_MESSAGE, MIB};
use crate::java::time::{Pattern, Spelling};
use crate::net::filter::Rule;
use crate::net::listen::Endpoint;
use crate::source::messages::{
    CustomFormat, Dialect, Format, KeptFields, PeerHeaders, Rewrite, Syntax, Syslog, TcpSettings, UdpSettings,
};
use crate::source::{Ports, http, rpc};

const ALL_INTERFACES: &str = "0.0.0.0";

fn endpoint(section: &Section, host: Option<&str>, context: &Context) -> Option<Endpoint> {
    let port = section.required("port", "4141").and_then(|_| section.number("port", 0..=65_535));
    Some(Endpoint { host: host?.to_owned(), port: port? as u16, ipv4_only: context.ipv4_only() })
}

fn ports(section: &Section, endpoints: Option<Vec<Endpoint>>, context: &Context) -> Option<Ports> {
    let max_connections = section.number("maxConnections", POSITIVE).unwrap_or(10_000) as usize;
    let tls = tls_keys::of_source(section, context);
    Some(Ports { endpoints: endpoints?, tls, max_connections })
}

fn one_port(section: &Section, host: Option<&str>, context: &Context) -> Option<Ports> {
    ports(section, endpoint(section, host, context).map(|only| vec![only]), context)
}

fn max_frame(section: &Section) -> usize {
    section.number("maxFrameBytes", 1024..=1 << 30).map_or(64 * MIB, |bytes| bytes as usize)
}

/// Whether `compression-type` asks for deflate.
pub fn deflates(section: &Section) -> bool {
    let compression = section.get("compression-type").unwrap_or("none").to_lowercase();
    if !["none", "deflate"].contains(&&*compression) {
        section.warn(
            "compression-type",
            format!("`{compression}` means no compression"),
            "Write deflate at both ends, or none",
        );
    }
    compression == "deflate"
}

pub fn charset(section: &Section, key: &str) -> Option<Charset> {
    section.parsed(key, Charset::named(section.get(key)?), "Name the charset that the text is in")
}

pub fn avro(section: &Section, context: &Context) -> Option<rpc::Settings> {
    section.accept("threads");
    let deflate = deflates(section);
    let max_frame = max_frame(section);
    let filter = filter(section);
    Some(rpc::Settings {
        ports: one_port(section, section.required("bind", ALL_INTERFACES), context)?,
        deflate,
        filter,
        max_frame,
    })
}

fn filter(section: &Section) -> Vec<Rule> {
    if !section.flag("ipFilter", false) {
        if section.get("ipFilterRules").is_some() {
            section.warn(
                "ipFilterRules",
                "the rules have no effect, and every sender is admitted",
                "Set ipFilter = true",
            );
        }
        return Vec::new();
    }
    let example = "allow:ip:10.0.0.0/8, deny:ip:*";
    let rules =
        section.required("ipFilterRules", example).into_iter().flat_map(|text| text.trim_end_matches(',').split(','));
    let rules: Vec<_> = rules
        .filter_map(|rule| {
            section.parsed("ipFilterRules", Rule::parse(rule.trim()), &format!("Write rules such as {example}"))
        })
        .collect();
    if !rules.is_empty() && rules.iter().all(|rule| rule.allow) {
        section.warn(
            "ipFilterRules",
            "no rule denies, and a sender that matches no rule is admitted",
            "End the list with deny:ip:*",
        );
    }
    rules
}

pub fn http(section: &Section, context: &Context) -> Option<http::Settings> {
    for jetty in ["QueuedThreadPool", "HttpConfiguration", "ServerConnector"] {
        section.child(jetty).accept_all();
    }
    if let Some(key) = section.child("SslContextFactory").keys().first() {
        section.child("SslContextFactory").accept_all();
        let remedy = "Use keystore, client-auth, truststore and the other TLS keys in docs/reference/sources.md";
        section.error(
            &format!("SslContextFactory.{key}"),
            "Millpond has no Jetty, so it cannot honour this key",
            remedy,
        );
    }
    let handler = match section
        .get("handler")
        .map(|class| class.strip_prefix("org.apache.flume.source.http.").ok_or(class))
    {
        None | Some(Ok("JSONHandler")) => Some(http::Handler::Json),
        Some(Ok("BLOBHandler")) => {
            let names = section.get("handler.mandatoryParameters").unwrap_or_default().split(',').map(str::trim);
            Some(http::Handler::Blob { mandatory: names.filter(|name| !name.is_empty()).map(str::to_owned).collect() })
        }
        Some(Ok(class) | Err(class)) => {
            section.child("handler").accept_all();
            let remedy = "Write org.apache.flume.source.http.JSONHandler. Or write org.apache.flume.source.http.BLOBHandler, \
                and let a script interceptor take the request apart";
            section.error("handler", format!("`{class}` is no built-in handler, and Millpond runs no Java"), remedy);
            None
        }
    };
    let max_request = max_frame(section);
    let ports = one_port(section, section.get("bind").or(Some(ALL_INTERFACES)), context);
    Some(http::Settings { ports: ports?, handler: handler?, max_request })
}

pub fn netcat(section: &Section, context: &Context) -> Option<TcpSettings> {
    // The key counts characters, of up to four bytes each. Flume drops a longer line, so no lower limit is worth keeping.
    let characters = section.number("max-line-length", 1..=LONGEST_LINE as i64).unwrap_or(0) as usize;
    let max_message = (characters * 4).clamp(LONGEST_MESSAGE, LONGEST_LINE);
    let syntax = Syntax::Plain(charset(section, "encoding").unwrap_or(Charset::UTF_8));
    let answers = section.flag("ack-every-event", true);
    let ports = one_port(section, section.required("bind", ALL_INTERFACES), context)?;
    Some(TcpSettings { ports, format: Format { syntax, peer_headers: PeerHeaders::default() }, max_message, answers })
}

pub fn netcat_udp(section: &Section, context: &Context) -> Option<UdpSettings> {
    let peer_headers =
        PeerHeaders { address_and_port: section.get("remoteAddress").map(str::to_owned), ..PeerHeaders::default() };
    let endpoint = endpoint(section, section.get("bind").or(Some(ALL_INTERFACES)), context)?;
    Some(UdpSettings { endpoint, format: Format { syntax: Syntax::Plain(Charset::UTF_8), peer_headers } })
}

fn syslog_host<'a>(section: &Section<'a>) -> &'a str {
    if section.get("host").is_none() && section.get("bind").is_some() {
        section.warn(
            "bind",
            "a syslog source has no key bind, so it listens on all interfaces",
            "Write host in its place",
        );
    }
    section.get("host").unwrap_or(ALL_INTERFACES)
}

fn event_size(section: &Section) -> usize {
    section.number("eventSize", 1..=LONGEST_LINE as i64).map_or(LONGEST_MESSAGE, |bytes| bytes.max(10) as usize)
}

pub fn syslog_tcp(section: &Section, context: &Context) -> Option<TcpSettings> {
    let format = syslog_format(section, Dialect::Single { custom: custom_format(&section.child("format")) }, context);
    let max_message = event_size(section);
    Some(TcpSettings {
        ports: one_port(section, Some(syslog_host(section)), context)?,
        format,
        max_message,
        answers: false,
    })
}

pub fn syslog_udp(section: &Section, context: &Context) -> Option<UdpSettings> {
    let format = syslog_format(section, Dialect::Single { custom: custom_format(&section.child("format")) }, context);
    Some(UdpSettings { endpoint: endpoint(section, Some(syslog_host(section)), context)?, format })
}

pub fn multiport_syslog(section: &Section, context: &Context) -> Option<TcpSettings> {
    section.accept("batchSize readBufferBytes readBufferSize numProcessors");
    let port =
        |key: &str, text: &str| section.parsed(key, text.parse::<u16>(), "Write port numbers, with blanks between");
    let of_ports = section.child("charset.port");
    let port_charsets = of_ports.keys().into_iter().filter_map(|key| {
        charset(&of_ports, key).and_then(|charset| Some((port(&format!("charset.port.{key}"), key)?, charset)))
    });
    let charset = charset(section, "charset.default").unwrap_or(Charset::UTF_8);
    let mut format =
        syslog_format(section, Dialect::Multiport { charset, port_charsets: port_charsets.collect() }, context);
    format.peer_headers.own_port = section.get("portHeader").map(str::to_owned);
    let max_message = event_size(section);

    let host = syslog_host(section);
    let endpoint =
        |text| Some(Endpoint { host: host.to_owned(), port: port("ports", text)?, ipv4_only: context.ipv4_only() });
    let endpoints =
        section.required("ports", "5140 5141").and_then(|_| section.list("ports").into_iter().map(endpoint).collect());
    let ports = ports(section, endpoints.filter(|all: &Vec<_>| !all.is_empty()), context)?;
    Some(TcpSettings { ports, format, max_message, answers: false })
}

fn syslog_format(section: &Section, dialect: Dialect, context: &Context) -> Format {
    let mut kept = KeptFields::default();
    let words = section.get("keepFields").unwrap_or_default().to_lowercase();
    for word in words.split([' ', '\t', ',']).filter(|word| !word.is_empty()) {
        match word {
            "none" | "false" => {}
            "all" | "true" => kept.all = true,
            "priority" => kept.priority = true,
            "version" => kept.version = true,
            "timestamp" => kept.timestamp = true,
            "hostname" => kept.hostname = true,
            _ => {
                let remedy = "Write all, none, or some of: priority version timestamp hostname";
                section.warn("keepFields", format!("there is no field `{word}` to keep"), remedy);
            }
        }
    }
    let peer_headers = PeerHeaders {
        address: section.get("clientIPHeader").map(str::to_owned),
        host_name: section.get("clientHostnameHeader").map(str::to_owned),
        ..PeerHeaders::default()
    };
    Format { syntax: Syntax::Syslog(Syslog { dialect, kept, zone: context.zone.zone }), peer_headers }
}

fn custom_format(section: &Section) -> Option<CustomFormat> {
    let regex = section.whole_pattern("regex", section.get("regex")?);
    let rewrite_time = section.get("search").and_then(|search| {
        let search = section.parsed("search", crate::java::regex::JavaRegex::new(search), "Correct the pattern")?;
        let replacement = search.replacement(section.get("replace").unwrap_or_default());
        Some(Rewrite { replacement: section.parsed("replace", replacement, "Correct the replacement")?, search })
    });
    let time = section.get("dateFormat").and_then(|pattern| {
        section.parsed("dateFormat", Pattern::parse(pattern), "Write a Java pattern such as yyyy-MM-dd HH:mm:ss")
    });
    Some(CustomFormat { regex: regex?, rewrite_time, time: time.map(Spelling::Pattern) })
}
