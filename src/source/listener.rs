//! A source that listens on TCP ports, and counts its connections. Its [`Protocol`] talks to each sender.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::intake::Intake;
use super::interface::{SenderStatus, Source};
use super::senders::Sender;
use crate::base::env::Env;
use crate::base::limits::SENDER_SILENCE;
use crate::net::listen::{Endpoint, listen_on};
use crate::net::rpc::reader::Stream;
use crate::net::tls;

#[derive(Clone, Debug, PartialEq)]
pub struct Ports {
    /// There is at least one.
    pub endpoints: Vec<Endpoint>,
    pub tls: Option<tls::Settings>,
    pub max_connections: usize,
}

#[async_trait::async_trait]
pub trait Protocol: Send + Sync + 'static {
    /// Serves one connection to its end. It must end soon after [`Listening::stop`] is cancelled.
    async fn serve(&self, socket: TcpStream, sender: &Sender);

    /// Runs for as long as the source does.
    async fn accompany(&self) {}
}

/// What the connections of one source share, whatever their protocol.
pub struct Listening {
    pub env: Env,
    pub intake: Arc<Intake>,
    pub stop: CancellationToken,
    pub ports: Ports,
    certificates: tls::Renewing,
}

#[derive(Clone)]
pub struct Listener {
    listening: Arc<Listening>,
    protocol: Arc<dyn Protocol>,
    /// The state of each endpoint.
    sockets: Arc<Mutex<Vec<Result<SocketAddr, NotListening>>>>,
    senders: Arc<Mutex<Senders>>,
    /// The limit on the connections of all sources together.
    connections: Arc<Semaphore>,
    tasks: TaskTracker,
}

#[derive(Default)]
struct Senders {
    /// The connected senders, by the serial number of their connection.
    connected: BTreeMap<u64, Arc<Sender>>,
    last_serial: u64,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum NotListening {
    #[error("it is still starting")]
    NotStarted,
    #[error("cannot listen on {endpoint}: {error}. Stop what has the port, or change bind and port")]
    Failed { endpoint: String, error: io::Error },
    #[error("it is stopping")]
    Stopping,
}

#[derive(Debug, thiserror::Error)]
enum TooMany {
    #[error("there are {0}. Raise maxConnections")]
    Own(usize),
    #[error("all sources together have {0}. Raise the limit on open files (ulimit -Hn)")]
    All(usize),
}

impl Listening {
    pub fn new(env: &Env, intake: Arc<Intake>, ports: Ports) -> Arc<Self> {
        Arc::new(Self {
            env: env.clone(),
            intake,
            stop: CancellationToken::new(),
            ports,
            certificates: Default::default(),
        })
    }

    /// Puts TLS over the stream, if the source has it.
    pub async fn secure(&self, stream: Box<dyn Stream>) -> io::Result<Box<dyn Stream>> {
        let Some(tls) = &self.ports.tls else { return Ok(stream) };
        let acceptor = TlsAcceptor::from(self.certificates.current(tls).map_err(io::Error::other)?);
        match timeout(SENDER_SILENCE, acceptor.accept(stream)).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(secured) => Ok(Box::new(secured)),
            Err(error) => Err(io::Error::other(format!(
                "its TLS handshake failed: {error}. Compare ssl, compression-type and the certificates at both ends"
            ))),
        }
    }

    /// The same for a new connection. `None` if the source stops first, or if the handshake fails, which is reported.
    pub async fn open(&self, socket: TcpStream, peer: IpAddr) -> Option<Box<dyn Stream>> {
        let _ = socket.set_nodelay(true);
        if self.ports.tls.is_none() {
            return Some(Box::new(socket));
        }
        // A sender may connect long before it has anything to say, and a health check never says anything.
        self.stop.run_until_cancelled(socket.peek(&mut [0])).await?.ok().filter(|len| *len > 0)?;
        let secured = self.stop.run_until_cancelled(self.secure(Box::new(socket))).await?;
        secured.inspect_err(|error| self.connection_failed(peer, error)).ok()
    }

    pub fn connection_failed(&self, peer: IpAddr, error: &dyn std::fmt::Display) {
        self.intake.stats.bad_connections.add(1);
        self.call_failed(peer, format!("its connection is closed, because {error}"));
        tracing::warn!(source = self.intake.name, %peer, "a connection is closed, because {error}");
    }

    pub fn call_failed(&self, sender: IpAddr, cause: String) {
        self.intake.note_trouble(sender, self.env.now_ms(), |trouble| trouble.call_failed(cause));
    }
}

/// Logs the outcome of a try to listen, and returns the address to show.
pub(super) fn report_bind(
    source: &str,
    endpoint: &Endpoint,
    bound: io::Result<SocketAddr>,
) -> Result<SocketAddr, NotListening> {
    match bound {
        Ok(own) => {
            // `0.0.0.0` is shown as it is configured, although its socket may be one of IPv6.
            let address = SocketAddr::new(endpoint.host.parse().unwrap_or(own.ip()), own.port());
            tracing::info!(source, "listening on {address}");
            Ok(address)
        }
        Err(error) => {
            let why = NotListening::Failed { endpoint: endpoint.to_string(), error };
            tracing::error!(source, "{why}. Millpond keeps trying");
            Err(why)
        }
    }
}

impl Listener {
    pub fn new(listening: Arc<Listening>, protocol: impl Protocol, connections: Arc<Semaphore>) -> Self {
        let sockets = listening.ports.endpoints.iter().map(|_| Err(NotListening::NotStarted)).collect();
        Self {
            listening,
            protocol: Arc::new(protocol),
            sockets: Arc::new(Mutex::new(sockets)),
            senders: Arc::default(),
            connections,
            tasks: TaskTracker::new(),
        }
    }

    async fn bind(&self, index: usize) -> Option<TcpListener> {
        let endpoint = &self.listening.ports.endpoints[index];
        let (address, listener) = match listen_on(endpoint).await {
            Ok(listener) => (listener.local_addr(), Some(listener)),
            Err(error) => (Err(error), None),
        };
        self.sockets.lock()[index] = report_bind(&self.listening.intake.name, endpoint, address);
        listener
    }

    /// Like Flume it keeps trying to listen, since the old collector may still be stopping.
    async fn listen(&self, index: usize, mut listener: Option<TcpListener>) {
        loop {
            match &listener {
                Some(listener) => self.accept(listener).await,
                None => {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    listener = self.bind(index).await;
                }
            }
        }
    }

    async fn accept(&self, listener: &TcpListener) {
        let Intake { name: source, stats, .. } = &*self.listening.intake;
        let (socket, peer) = match listener.accept().await {
            Ok((socket, peer)) => (socket, SocketAddr::new(peer.ip().to_canonical(), peer.port())),
            Err(error) => {
                tracing::error!(
                    source,
                    "cannot accept a connection: {error}. Raise the limit on open files (ulimit -n)"
                );
                return tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        match self.admit() {
            Ok(permit) => self.serve(socket, peer, permit),
            Err(why) => {
                stats.denied_connections.add(1);
                self.listening.call_failed(peer.ip(), format!("its connection is refused, as {why}"));
                tracing::warn!(source, peer = %peer.ip(), "a connection is refused, as {why}");
            }
        }
    }

    fn admit(&self) -> Result<OwnedSemaphorePermit, TooMany> {
        let own = self.listening.ports.max_connections;
        if self.senders.lock().connected.len() >= own {
            return Err(TooMany::Own(own));
        }
        self.connections.clone().try_acquire_owned().map_err(|_| TooMany::All(self.listening.env.sizes.connections))
    }

    fn serve(&self, socket: TcpStream, peer: SocketAddr, permit: OwnedSemaphorePermit) {
        let sender = Arc::new(Sender::new(peer));
        let serial = {
            let senders = &mut *self.senders.lock();
            senders.last_serial += 1;
            senders.connected.insert(senders.last_serial, sender.clone());
            senders.last_serial
        };
        let protocol = self.protocol.clone();
        let senders = self.senders.clone();
        self.listening.env.spawn(self.tasks.track_future(async move {
            protocol.serve(socket, &sender).await;
            senders.lock().connected.remove(&serial);
            drop(permit);
        }));
    }

    fn spawn_until_stop(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stop = self.listening.stop.clone();
        self.listening.env.spawn(self.tasks.track_future(async move { _ = stop.run_until_cancelled(task).await }));
    }
}

#[async_trait::async_trait]
impl Source for Listener {
    async fn start(&self) {
        let protocol = self.protocol.clone();
        self.spawn_until_stop(async move { protocol.accompany().await });
        for index in 0..self.listening.ports.endpoints.len() {
            let listener = self.bind(index).await;
            let own = self.clone();
            self.spawn_until_stop(async move { own.listen(index, listener).await });
        }
    }

    async fn stop(&self) {
        self.sockets.lock().fill_with(|| Err(NotListening::Stopping));
        self.listening.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    fn obstacle(&self) -> Option<String> {
        self.sockets.lock().iter().find_map(|socket| socket.as_ref().err().map(NotListening::to_string))
    }

    fn address(&self) -> Option<SocketAddr> {
        self.sockets.lock().iter().flatten().next().copied()
    }

    fn certificate_fault(&self) -> Option<String> {
        self.listening.certificates.fault(self.listening.ports.tls.as_ref()?)
    }

    fn senders(&self) -> Vec<SenderStatus> {
        let mut senders: Vec<_> = self.senders.lock().connected.values().map(|sender| sender.status()).collect();
        senders.sort_by_key(|sender| sender.peer);
        senders
    }
}
