//! HDFS through `hdfs-native`, with the workarounds that it needs under faults.

mod clients;
mod errors;
mod replicas;
mod writer;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::FutureExt;
use hdfs_native::client::FileStatus;
use hdfs_native::file::FileReader;
use hdfs_native::{ClientBuilder, HdfsError, WriteOptions};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::hadoop::Conf;
use super::{Address, Error, Kind, Result, Stat, Stats, Store, Writer};
pub use clients::tasks;
use clients::{Client, Clients};
use replicas::Ladder;
use writer::HdfsWriter;

/// Unless Hadoop's XML says otherwise.
const DEFAULTS: [(&str, &str); 2] = [
    // Go on with the remaining DataNodes when one dies and there is no spare.
    ("dfs.client.block.write.replace-datanode-on-failure.best-effort", "true"),
    // A read must leave a frozen replica well before its own time limit.
    ("dfs.client.socket-timeout", "5000"),
];

/// Before the name of a name service.
const NAMENODES: &str = "dfs.ha.namenodes.";

/// Between two logins that fail.
const LOGIN_PAUSE: Duration = Duration::from_secs(5);
/// Longer than a round of the markers. Their reads sweep by themselves, and a DataNode may log a read that only begins.
const SWEEP_AFTER: Duration = Duration::from_secs(70);

pub struct Hdfs(Arc<Shared>);

struct Shared {
    cluster: String,
    address: Address,
    conf: Arc<Conf>,
    clients: Mutex<Clients>,
    ladder: Mutex<Ladder>,
    /// Keeps a burst of new files from making each other miss the short limit on a new pipeline.
    proofs: Semaphore,
    /// Files whose writer was dropped with its block open. It sends heartbeats until their lease is recovered.
    abandoned: Mutex<HashMap<String, Weak<Client>>>,
    sweeper: Mutex<Option<AbortOnDropHandle<()>>>,
    stats: Arc<Stats>,
}

impl Hdfs {
    pub fn new(cluster: &str, address: &Address, conf: Arc<Conf>, stats: Arc<Stats>) -> Self {
        Self(Arc::new(Shared {
            cluster: cluster.to_owned(),
            address: address.clone(),
            ladder: Mutex::new(Ladder::new(conf.replication, address.min_replicas)),
            conf,
            clients: Mutex::default(),
            proofs: Semaphore::new(32),
            abandoned: Mutex::default(),
            sweeper: Mutex::default(),
            stats,
        }))
    }
}

impl Shared {
    fn client(&self) -> Result<Arc<Client>> {
        self.clients.lock().current(|rotation| {
            // The XML has been read already; a path that is no directory keeps the client from reading it again.
            let mut builder = ClientBuilder::new().with_url(&self.cluster).with_config_dir("/dev/null");
            builder = builder.with_config(self.settings(rotation));
            if let Some(login) = &self.address.login {
                builder = builder.with_kerberos_principal(&login.principal).with_kerberos_keytab(&login.keytab);
            }
            if let Some(user) = &self.address.proxy_user {
                builder = builder.with_user(user);
            }
            builder
        })
    }

    /// A client never leaves a frozen NameNode, so after each stall the new one begins with the next.
    fn settings(&self, rotation: usize) -> BTreeMap<String, String> {
        let mut settings: BTreeMap<_, _> =
            DEFAULTS.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        settings.extend(self.conf.values.clone());
        for (key, value) in &mut settings {
            if key.starts_with(NAMENODES) {
                let mut names: Vec<_> = value.split(',').map(str::trim).collect();
                let count = names.len();
                names.rotate_left(rotation % count);
                *value = names.join(",");
            } else if key.starts_with("fs.viewfs.mounttable.")
                && let Ok((Some(cluster), path)) = self.conf.locate(value)
            {
                *value = format!("{cluster}{path}");
            }
        }
        // Try each NameNode and then report the real error: waiting and retrying is the sink's job.
        settings.insert("dfs.client.failover.max.attempts".to_owned(), self.namenodes().to_string());
        settings.insert("dfs.client.failover.sleep.base.millis".to_owned(), "50".to_owned());
        if let Some(table) = self.cluster.strip_prefix("viewfs://") {
            // The client insists on a fallback. No NameNode accepts this one, so unmounted paths fail as in Java.
            let prefix = format!("fs.viewfs.mounttable.{table}.link");
            let link = settings.iter().find(|(key, _)| key.starts_with(&prefix));
            if let Some(Ok((Some(cluster), _))) = link.map(|(_, target)| self.conf.locate(target)) {
                settings.entry(format!("{prefix}Fallback")).or_insert(format!("{cluster}/not:mounted"));
            }
        }
        settings
    }

    /// The most that any name service has.
    fn namenodes(&self) -> usize {
        let lists = self.conf.values.iter().filter(|(key, _)| key.starts_with(NAMENODES));
        lists.map(|(_, names)| names.split(',').count()).max().unwrap_or(1)
    }

    fn sort(&self, client: &Client, error: HdfsError, otherwise: Kind) -> Error {
        let mut sorted = errors::sort(&error, otherwise);
        if matches!(error, HdfsError::FatalRPCError(..) | HdfsError::SASLError(_) | HdfsError::GSSAPIError(..)) {
            // A new client logs in again, from the keytab as it is now.
            if client.born.elapsed() >= LOGIN_PAUSE {
                self.clients.lock().replace_if(|current| std::ptr::eq(&**current, client));
            }
            sorted.message += &match &self.address.login {
                Some(login) => {
                    format!(". The login is {}, which `klist -k {}` must show", login.principal, login.keytab)
                }
                None => ". No hdfs.kerberosPrincipal is set".to_owned(),
            };
        }
        sorted
    }

    async fn on<T>(
        &self,
        client: &Client,
        kind: Kind,
        work: impl Future<Output = hdfs_native::Result<T>>,
    ) -> Result<T> {
        client.guard(kind, work).await?.map_err(|error| self.sort(client, error, kind))
    }

    async fn call<T>(&self, call: impl AsyncFnOnce(hdfs_native::Client) -> hdfs_native::Result<T>) -> Result<T> {
        let client = self.client()?;
        self.on(&client, Kind::Store, call(client.native.clone())).await
    }

    /// The client keeps the sockets of finished reads, and closes stale ones only as another read begins. So begin one.
    fn sweep_after(&self, client: Arc<Client>, reader: FileReader) {
        *self.sweeper.lock() = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::time::sleep(SWEEP_AFTER).await;
            client.guard(Kind::File, reader.read_range(0, 1)).now_or_never();
        })));
    }

    async fn begin_recovery(&self, path: &str) -> Result<bool> {
        let result = self.call(async |client| client.recover_lease(path).await).await;
        match &result {
            Ok(_) => drop(self.abandoned.lock().remove(path)),
            Err(error) if error.kind == Kind::Missing => self.gone(path),
            Err(_) => {}
        }
        result
    }

    /// Once a file is gone with its lease, only the end of its client stops an abandoned writer.
    fn gone(&self, path: &str) {
        let owner = self.abandoned.lock().remove(path);
        if let Some(owner) = owner {
            self.clients.lock().replace_if(|client| owner.ptr_eq(&Arc::downgrade(client)));
        }
    }

    async fn restore_replicas(&self, path: &str) -> Result<()> {
        self.call(async |client| client.set_replication(path, self.conf.replication).await.map(drop)).await
    }
}

fn stat(status: FileStatus) -> Stat {
    Stat {
        path: status.path,
        len: status.length as u64,
        is_dir: status.isdir,
        modified_ms: status.modification_time as i64,
    }
}

#[async_trait]
impl Store for Hdfs {
    async fn create(&self, path: &str) -> Result<Box<dyn Writer>> {
        let shared = &self.0;
        let replicas = shared.ladder.lock().replicas(Instant::now());
        // The client reads none of these from the XML.
        let options = WriteOptions::default().replication(replicas).block_size(shared.conf.block_size);
        let options = options.permission(0o666 & !shared.conf.umask);
        let client = shared.client()?;
        let file = shared.on(&client, Kind::Store, client.native.create(path, options)).await?;
        Ok(Box::new(HdfsWriter::new(shared, client, file, path, replicas)))
    }

    async fn append(&self, path: &str) -> Result<Box<dyn Writer>> {
        let (client, replicas) = (self.0.client()?, self.0.conf.replication);
        match self.0.on(&client, Kind::Store, client.native.append(path)).await {
            Ok(file) => Ok(Box::new(HdfsWriter::new(&self.0, client, file, path, replicas))),
            Err(error) if error.kind == Kind::Exists => Err(Error { kind: Kind::Leased, ..error }),
            Err(error) => Err(error),
        }
    }

    async fn stat(&self, path: &str) -> Result<Option<Stat>> {
        match self.0.call(async |client| client.get_file_info(path).await).await {
            Ok(status) => Ok(Some(stat(status))),
            Err(error) if error.kind == Kind::Missing || error.message.contains("is not a directory") => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn list(&self, dir: &str) -> Result<Vec<Stat>> {
        Ok(self.0.call(async |client| client.list_status(dir, false).await).await?.into_iter().map(stat).collect())
    }

    async fn read(&self, path: &str, offset: u64, len: usize) -> Result<Bytes> {
        let client = self.0.client()?;
        let reader = self.0.on(&client, Kind::Store, client.native.read(path)).await?;
        let len = len.min(reader.file_length().saturating_sub(offset as usize));
        if len == 0 {
            return Ok(Bytes::new());
        }
        let bytes = self.0.on(&client, Kind::File, reader.read_range(offset as usize, len)).await?;
        self.0.sweep_after(client, reader);
        Ok(bytes)
    }

    async fn recover_lease(&self, path: &str) -> Result<bool> {
        if !self.0.begin_recovery(path).await? {
            return Ok(false);
        }
        let status = self.0.call(async |client| client.get_file_info(path).await).await?;
        if status.replication.is_some_and(|replicas| (1..self.0.conf.replication).contains(&replicas)) {
            self.0.restore_replicas(path).await?;
        }
        Ok(true)
    }

    async fn rename(&self, from: &str, to: &str, overwrite: bool) -> Result<()> {
        self.0.call(async |client| client.rename(from, to, overwrite).await).await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        // DataNodes hear of a deleted open block only at their next block report, hours later.
        if self.0.abandoned.lock().contains_key(path) {
            let _ = self.0.begin_recovery(path).await;
        }
        self.0.call(async |client| client.delete(path, false).await).await?;
        self.0.gone(path);
        Ok(())
    }

    fn namenodes(&self) -> usize {
        self.0.namenodes()
    }

    fn stalled(&self, started: Instant) {
        self.0.clients.lock().stalled(started);
    }
}
