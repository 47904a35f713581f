//! Where `millpond send` sends to: flags, or the RPC properties of `flume-ng avro-client`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::app::agent::Origin;
use crate::app::config::properties;
use crate::net::keystore::Keystore;
use crate::net::rpc::client::Destination;
use crate::net::tls::{self, Identity};

#[derive(clap::Args)]
pub struct Flags {
    /// The collector's host [default: localhost]
    #[arg(short = 'H', long)]
    host: Option<String>,
    /// The port of its avro source [default: 4141]
    #[arg(short, long)]
    port: Option<u16>,
    /// Properties of an Avro sink: ssl, truststore, keystore, compression-type, batch-size and so on
    #[arg(short = 'P', long = "rpcProps", value_name = "FILE")]
    rpc_props: Option<PathBuf>,
}

pub fn read_properties(path: &Path) -> Result<BTreeMap<String, String>> {
    let mut findings = Vec::new();
    let entries: Vec<_> =
        Origin(vec![path.to_owned()]).read()?.iter().flat_map(|file| properties::parse(file, &mut findings)).collect();
    if let Some(finding) = findings.first() {
        bail!("{}: {}. {}", finding.place(), finding.message, finding.remedy);
    } else if let Some(entry) = entries.iter().find(|entry| entry.garbled) {
        bail!("{}:{}: this line is not UTF-8. Save the file as UTF-8", entry.file, entry.line);
    }
    Ok(entries.into_iter().map(|entry| (entry.key, properties::trim(&entry.value).to_owned())).collect())
}

impl Flags {
    /// Returns where to send the events, and how many go into a batch.
    pub fn target(&self) -> Result<(Destination, u32)> {
        let properties = self.rpc_props.as_deref().map(read_properties).transpose()?.unwrap_or_default();
        let get = |key: &str| properties.get(key).map(String::as_str);
        let is = |key, word: &str| get(key).is_some_and(|text| text.eq_ignore_ascii_case(word));
        let number = |key, default: u32| {
            get(key)
                .map_or(Ok(default), str::parse)
                .with_context(|| format!("{key} in the RPC properties is no number"))
        };
        let store = |key: &str| {
            get(key).map(|path| Keystore {
                path: path.into(),
                password: get(&format!("{key}-password")).unwrap_or_default().to_owned(),
            })
        };
        let first = get("hosts")
            .and_then(|names| get(&format!("hosts.{}", names.split_whitespace().next()?))?.rsplit_once(':'));
        let port = first
            .map(|(_, port)| port)
            .or(get("port"))
            .map_or(Ok(4141), str::parse)
            .context("the port in the RPC properties is no number")?;
        let tls = match (is("ssl", "true"), is("trust-all-certs", "true"), store("truststore")) {
            (false, ..) => None,
            (true, false, None) => {
                bail!("with ssl = true, set truststore to a JKS, PKCS12 or PEM file, or trust-all-certs = true")
            }
            (true, trust_all, trusted) => {
                let identity = store("certificate-file")
                    .or(store("keystore"))
                    .map(|certificate| Identity { key: store("key-file").unwrap_or(certificate.clone()), certificate });
                let settings = tls::ClientSettings { trusted: trusted.filter(|_| !trust_all), identity };
                settings.load()?;
                Some(settings)
            }
        };
        let target = Destination {
            host: self
                .host
                .as_deref()
                .or(first.map(|(host, _)| host))
                .or(get("hostname"))
                .unwrap_or("localhost")
                .to_owned(),
            port: self.port.unwrap_or(port),
            deflate_level: is("compression-type", "deflate").then_some(number("compression-level", 6)?.min(9)),
            tls,
            connect_timeout: Duration::from_millis(number("connect-timeout", 20_000)?.max(1000).into()),
            request_timeout: Duration::from_millis(number("request-timeout", 20_000)?.max(1000).into()),
        };
        Ok((target, number("batch-size", 1000)?.clamp(1, 100_000)))
    }
}
