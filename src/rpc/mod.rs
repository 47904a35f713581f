//! Avro RPC as Flume speaks it: the server behind a source, and a client.

mod call;
pub mod client;
mod connection;
mod deflate;
pub mod filter;
mod foreign;
mod frame;
pub mod keystore;
mod reader;
#[cfg(test)]
mod tests;
pub mod tls;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::batcher::Batcher;
use crate::counter::Counter;
use crate::env::Env;

/// A lookup keeps its thread while DNS is down, and the journal needs threads of the same pool.
const MAX_LOOKUPS: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub bind: String,
    pub port: u16,
    /// Keeps `0.0.0.0` from serving IPv6 too.
    pub ipv4_only: bool,
    pub deflate: bool,
    pub tls: Option<tls::Settings>,
    pub filter: Vec<filter::Rule>,
    pub max_frame: usize,
    pub max_connections: usize,
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Stats {
    pub received: Counter,
    pub accepted: Counter,
    pub bytes: Counter,
    pub appends: Counter,
    pub appends_accepted: Counter,
    pub batches: Counter,
    pub batches_accepted: Counter,
    pub refused: Counter,
    pub bad_connections: Counter,
    pub denied_connections: Counter,
}

/// One connection, for `millpond status`.
#[derive(Default)]
pub struct Sender {
    pub events: Counter,
    pub last_ms: AtomicI64,
}

pub struct Server {
    pub name: String,
    pub settings: Settings,
    pub stats: Stats,
    /// Replaced by a reload, while the connections stay.
    pub batcher: Mutex<Arc<Batcher>>,
    /// The address, or why the source does not listen.
    pub listening: Mutex<Result<SocketAddr, String>>,
    pub senders: Mutex<BTreeMap<(SocketAddr, u64), Arc<Sender>>>,
    env: Env,
    connections: Arc<Semaphore>,
    lookups: Semaphore,
    protocols: call::Protocols,
    budget: reader::Budget,
    certificates: tls::Renewing,
    stop: CancellationToken,
    tasks: TaskTracker,
}

impl Server {
    pub fn new(
        env: &Env,
        name: &str,
        settings: Settings,
        batcher: Arc<Batcher>,
        connections: Arc<Semaphore>,
    ) -> Arc<Self> {
        Arc::new(Self {
            name: name.to_owned(),
            settings,
            stats: Stats::default(),
            batcher: Mutex::new(batcher),
            listening: Mutex::new(Err("it has not started".to_owned())),
            senders: Mutex::default(),
            env: env.clone(),
            connections,
            lookups: Semaphore::new(MAX_LOOKUPS),
            protocols: Default::default(),
            budget: Default::default(),
            certificates: Default::default(),
            stop: CancellationToken::new(),
            tasks: TaskTracker::new(),
        })
    }

    /// Returns after the first try. Like Flume, it keeps trying, since the old collector may still be stopping.
    pub async fn listen(self: &Arc<Self>) {
        let (server, mut listener) = (self.clone(), self.bind().await);
        let run = async move {
            loop {
                match listener {
                    Some(listener) => return server.accept(listener).await,
                    None => tokio::time::sleep(Duration::from_secs(1)).await,
                }
                listener = server.bind().await;
            }
        };
        let stop = self.stop.clone();
        self.env.spawn(self.tasks.track_future(async move { _ = stop.run_until_cancelled(run).await }));
    }

    async fn bind(&self) -> Option<TcpListener> {
        let Settings { bind, port, ipv4_only, .. } = &self.settings;
        let bound = listen_on(bind, *port, *ipv4_only).await.and_then(|listener| {
            let own = listener.local_addr()?;
            // `0.0.0.0` is shown as it is configured, although its socket may be one of IPv6.
            Ok((SocketAddr::new(bind.parse().unwrap_or(own.ip()), own.port()), listener))
        });
        let bound = bound.map_err(|error| {
            format!("cannot listen on {bind}:{port}: {error}. Stop what has the port, or change bind and port")
        });
        match &bound {
            Ok((address, _)) => tracing::info!(source = self.name, "listening on {address}"),
            Err(why) => tracing::error!(source = self.name, "{why}. Millpond keeps trying"),
        }
        *self.listening.lock() = bound.as_ref().map(|(address, _)| *address).map_err(String::clone);
        bound.ok().map(|(_, listener)| listener)
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        for serial in 0.. {
            match listener.accept().await {
                Ok((socket, peer)) => {
                    let place = match self.place() {
                        Ok(place) => place,
                        Err(why) => {
                            self.stats.denied_connections.add(1);
                            tracing::warn!(source = self.name, peer = %peer.ip(), "a connection is refused, as {why}");
                            continue;
                        }
                    };
                    let (server, sender) = (self.clone(), Arc::<Sender>::default());
                    let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
                    self.senders.lock().insert((peer, serial), sender.clone());
                    self.env.spawn(self.tasks.track_future(async move {
                        connection::serve(&server, socket, peer, &sender).await;
                        server.senders.lock().remove(&(peer, serial));
                        drop(place);
                    }));
                }
                Err(error) => {
                    tracing::error!(
                        source = self.name,
                        "cannot accept a connection: {error}. Raise the limit on open files (ulimit -n)"
                    );
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    /// For one more connection.
    fn place(&self) -> Result<OwnedSemaphorePermit, String> {
        let (own, all) = (self.settings.max_connections, self.env.sizes.connections);
        if self.senders.lock().len() >= own {
            return Err(format!("there are {own}. Raise maxConnections"));
        }
        let place = self.connections.clone().try_acquire_owned();
        place.map_err(|_| format!("all sources together have {all}. Raise the limit on open files (ulimit -Hn)"))
    }

    /// Why senders should go elsewhere.
    pub fn obstacle(&self) -> Option<String> {
        let batcher = self.batcher.lock().clone();
        self.listening.lock().clone().err().or_else(|| batcher.obstacle().map(|refusal| refusal.to_string()))
    }

    /// Closes every connection, each after the reply to the call that it has begun.
    pub async fn stop(&self) {
        *self.listening.lock() = Err("it is stopping".to_owned());
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

/// As in Java, `0.0.0.0` serves IPv6 too, on a machine that has it.
pub async fn listen_on(host: &str, port: u16, ipv4_only: bool) -> std::io::Result<TcpListener> {
    let addresses = tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await?;
    let address = addresses.min_by_key(SocketAddr::is_ipv6).ok_or(std::io::ErrorKind::AddrNotAvailable)?;
    if address.ip() == Ipv4Addr::UNSPECIFIED && !ipv4_only {
        match listen_at(SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), port)) {
            Err(error) if error.kind() != std::io::ErrorKind::AddrInUse => {}
            result => return result,
        }
    }
    listen_at(address)
}

fn listen_at(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if address.is_ipv6() {
        rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
    }
    socket.set_reuseaddr(true)?;
    socket.set_keepalive(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}
