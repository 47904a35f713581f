//! What `--from` and `--to` name.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

pub struct Address {
    pub host: String,
    pub port: u16,
}

pub enum Source {
    Avro(Address),
    Http(Address),
    Syslog(Address),
    Kafka {
        brokers: String,
        topics: String,
    },
    /// A directory, with a regular expression for the names of the files.
    Logs(String),
    Spool(String),
}

pub enum Destination {
    /// The URL of the directory above the partitions, without a final slash.
    Directory(String),
    Collectors(Vec<Address>),
}

impl Address {
    fn parse(text: &str) -> Result<Self> {
        let parts = text.trim().trim_end_matches('/').rsplit_once(':');
        let address = parts.and_then(|(host, port)| {
            Some(Self { host: host.trim_matches(['[', ']']).to_owned(), port: port.parse().ok()? })
        });
        address.filter(|address| !address.host.is_empty()).with_context(|| format!("`{text}` is not HOST:PORT"))
    }
}

impl Source {
    pub fn parse(text: &str, working_dir: &Path) -> Result<Self> {
        refuse_secrets(text)?;
        let (kind, rest) = text.split_once(':').unwrap_or((text, ""));
        let after_slashes = rest.trim_start_matches('/');
        Ok(match kind.to_lowercase().as_str() {
            "avro" => Self::Avro(listening_address(after_slashes, 4141)?),
            "http" => Self::Http(listening_address(after_slashes, 8080)?),
            "syslog" => Self::Syslog(listening_address(after_slashes, 5140)?),
            "kafka" => {
                let parts = after_slashes.trim_end_matches('/').split_once('/');
                let (brokers, topics) = parts.context("name the topic too, as in kafka://broker1:9092/clicks")?;
                Self::Kafka { brokers: brokers.to_owned(), topics: topics.to_owned() }
            }
            "logs" => Self::Logs(log_pattern(&absolute(rest, working_dir)?)?),
            "spool" => Self::Spool(absolute(rest, working_dir)?),
            _ => bail!("--from must begin with avro://, http://, syslog://, kafka://, logs: or spool:"),
        })
    }
}

impl Destination {
    pub fn parse(text: &str, working_dir: &Path) -> Result<Self> {
        refuse_secrets(text)?;
        if let Some(list) = text.strip_prefix("avro://") {
            let addresses = list.split(',').map(|one| Address::parse(one.trim().trim_start_matches("avro://")));
            return Ok(Self::Collectors(addresses.collect::<Result<_>>()?));
        }
        let local = text.strip_prefix("file:").filter(|path| !path.starts_with('/'));
        let url = if text.contains(":/") {
            text.to_owned()
        } else {
            let path = local.unwrap_or(text);
            ensure!(!path.contains(':'), "`{text}` is no directory. For a collector, write avro://HOST:PORT");
            format!("file://{}", absolute(path, working_dir)?)
        };
        ensure!(
            !url.contains('%'),
            "--to has a %. Name the directory above the partitions. For another layout, change hdfs.path afterwards"
        );
        Ok(Self::Directory(url.trim_end_matches('/').to_owned()))
    }

    /// The same on every machine that writes to this destination.
    pub fn checksum(&self) -> u32 {
        let text = match self {
            Self::Directory(url) => url.clone(),
            Self::Collectors(all) => all.iter().map(|one| format!("{}:{},", one.host, one.port)).collect(),
        };
        crc32fast::hash(text.as_bytes())
    }
}

fn refuse_secrets(url: &str) -> Result<()> {
    ensure!(
        crate::base::secrets::hide_in_urls(url) == url,
        "a URL has a password or keys in it, which would be printed. Leave them out. docs/reference/s3.md says where keys go"
    );
    Ok(())
}

fn listening_address(text: &str, usual_port: u16) -> Result<Address> {
    if text.is_empty() { Ok(Address { host: "0.0.0.0".to_owned(), port: usual_port }) } else { Address::parse(text) }
}

/// The agent may run in another working directory, so the configuration has no relative path.
fn absolute(path: &str, working_dir: &Path) -> Result<String> {
    ensure!(!path.is_empty(), "a directory is missing after --from or --to");
    ensure!(!path.starts_with('~'), "the shell has not expanded the ~ in `{path}`. Write $HOME");
    let full: std::path::PathBuf = working_dir.join(path).components().collect();
    full.into_os_string().into_string().ok().context("the name of the working directory is not UTF-8")
}

/// Turns a shell pattern into what `TAILDIR` takes.
fn log_pattern(path: &str) -> Result<String> {
    ensure!(!Path::new(path).is_dir(), "{path} is a directory. Name its files, as in logs:{path}/*.log");
    let (directory, name) = path.rsplit_once('/').unwrap_or_default();
    ensure!(
        !directory.contains(['*', '?']) && !name.contains(['[', '{']),
        "a pattern for logs can have only * and ?, and only in the file's name. For more, change filegroups afterwards"
    );
    let mut pattern = format!("{directory}/");
    for char in name.chars() {
        match char {
            '*' => pattern += ".*",
            '?' => pattern += ".",
            '.' => pattern += "[.]",
            '\\' | '+' | '(' | ')' | '|' | '^' | '$' | ']' | '}' => pattern.extend(['\\', char]),
            _ => pattern.push(char),
        }
    }
    Ok(pattern)
}
