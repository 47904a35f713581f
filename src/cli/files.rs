//! Reaching, walking and reading stored files, for the commands that look at them.

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::{Buf, Bytes};
use tokio::runtime::Runtime;

use super::launch::Launch;
use crate::format::read::{self, Reading, Visit};
use crate::host;
use crate::store::hadoop::{self, Location};
use crate::store::{Address, Login, RealStores, Stat, Store, Stores, is_hidden, join_path, split_path};

#[derive(clap::Args)]
pub struct Access {
    #[command(flatten)]
    launch: Launch,
    /// Kerberos principal; without it, the ticket cache applies
    #[arg(long, requires = "keytab")]
    principal: Option<String>,
    #[arg(long, value_name = "FILE", requires = "principal")]
    keytab: Option<String>,
    /// The user to act as
    #[arg(long, value_name = "USER")]
    proxy_user: Option<String>,
}

pub struct Root {
    pub runtime: &'static Runtime,
    pub store: Arc<dyn Store>,
    pub address: Address,
    root: String,
}

/// Where a path from the command line leads.
pub struct Place {
    pub cluster: Option<String>,
    pub path: String,
}

impl Place {
    /// A path without a scheme is local if it exists here or `is_local` says so, and otherwise on `fs.defaultFS`.
    pub fn of(url: &str, hadoop: &hadoop::Conf, is_local: bool) -> Result<Self> {
        let Location { cluster, path } = if is_local || Path::new(url).exists() {
            Location { cluster: None, path: url }
        } else {
            hadoop.locate(url).with_context(|| crate::log::without_logins(url).into_owned())?
        };
        let path = if cluster.is_none() { std::path::absolute(path)?.display().to_string() } else { path.to_owned() };
        Ok(Self { cluster, path })
    }
}

/// The paths of the directories in `parent` that readers do not skip.
pub async fn visible_directories(store: &dyn Store, parent: &str) -> crate::store::Result<Vec<String>> {
    let listing = store.list(parent).await?;
    let names = listing.iter().filter(|entry| entry.is_dir).map(|entry| split_path(&entry.path).1);
    Ok(names.filter(|name| !is_hidden(name)).map(|name| join_path(parent, name)).collect())
}

impl Access {
    pub fn open(&self, urls: &[String]) -> Result<Vec<Root>> {
        let hadoop = self.launch.prepare()?.hadoop;
        let (runtime, stores) = (super::runtime()?, RealStores::new(hadoop.clone()));
        let login = self
            .principal
            .as_deref()
            .zip(self.keytab.clone())
            .map(|(principal, keytab)| Login { principal: host::in_principal(principal), keytab });
        let root = |url: &String| {
            let Place { cluster, path: root } = Place::of(url, &hadoop, false)?;
            let address =
                Address { login: login.clone(), proxy_user: self.proxy_user.clone(), ..Address::new(cluster) };
            Ok(Root { runtime, store: stores.get(&address), address, root })
        };
        urls.iter().map(root).collect()
    }
}

impl Root {
    /// Visits the root if it is a file, or else every file below it whose name and directories `wanted` admits.
    pub fn walk(&self, wanted: impl Fn(&str) -> bool, mut visit: impl FnMut(Stat) -> Result<()>) -> Result<()> {
        let url = |path: &str| self.address.url(path);
        let root = self.runtime.block_on(self.store.stat(&self.root)).with_context(|| url(&self.root))?;
        let mut pending = vec![Stat {
            path: self.root.clone(),
            ..root.with_context(|| format!("{} does not exist", url(&self.root)))?
        }];
        while let Some(next) = pending.pop() {
            if !next.is_dir {
                visit(next)?;
                continue;
            }
            let mut entries = self.runtime.block_on(self.store.list(&next.path)).with_context(|| url(&next.path))?;
            entries.retain(|entry| wanted(split_path(&entry.path).1));
            entries.sort_by(|one, other| other.path.cmp(&one.path));
            pending.extend(
                entries
                    .into_iter()
                    .map(|entry| Stat { path: join_path(&next.path, split_path(&entry.path).1), ..entry }),
            );
        }
        Ok(())
    }

    /// An error is the store's. What is wrong with the content is in the reading.
    pub fn read(&self, path: &str, visit: Visit) -> Result<Reading> {
        let mut input = Input { root: self, path, offset: 0, chunk: Bytes::new(), error: None };
        let reading = read::read(split_path(path).1, &mut input, visit);
        input.error.map_or(Ok(reading), |error| Err(error.into()))
    }
}

struct Input<'a> {
    root: &'a Root,
    path: &'a str,
    offset: u64,
    chunk: Bytes,
    error: Option<crate::store::Error>,
}

impl Read for Input<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.chunk.is_empty() {
            let chunk = self.root.runtime.block_on(self.root.store.read(self.path, self.offset, 8 << 20));
            self.chunk = chunk.map_err(|error| io::Error::other(self.error.insert(error).clone()))?;
            self.offset += self.chunk.len() as u64;
        }
        (&mut self.chunk).reader().read(out)
    }
}
