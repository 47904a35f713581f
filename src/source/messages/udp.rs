//! Messages over UDP. A sender cannot be slowed down, so datagrams wait in memory up to a limit, and drops are counted.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::UdpSocket;
use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::format::Format;
use super::names::Names;
use crate::base::env::Env;
use crate::base::event::BatchBuilder;
use crate::base::limits::{BATCH_OF_LINES, KIB, WAITING_DATAGRAMS};
use crate::net::listen::{Endpoint, bind_udp, dropped_datagrams};
use crate::source::intake::Intake;
use crate::source::interface::Source;
use crate::source::listener::{NotListening, report_bind};
use crate::source::splitting::Piece;

const LARGEST_DATAGRAM: usize = 64 * KIB;
/// What a waiting datagram costs in memory besides its bytes.
const OVERHEAD: usize = 96;

#[derive(Clone, Debug, PartialEq)]
pub struct UdpSettings {
    pub endpoint: Endpoint,
    pub format: Format,
}

pub struct UdpSource {
    shared: Arc<Shared>,
    tasks: TaskTracker,
}

struct Shared {
    env: Env,
    settings: UdpSettings,
    intake: Arc<Intake>,
    stop: CancellationToken,
    socket: Mutex<Result<SocketAddr, NotListening>>,
    queue: Mutex<Queue>,
    queue_changed: Notify,
}

#[derive(Default)]
struct Queue {
    datagrams: Vec<Datagram>,
    /// The memory of these datagrams, and of those that are being put.
    bytes: usize,
    /// No more datagrams will come.
    is_closed: bool,
}

struct Datagram {
    sender: SocketAddr,
    bytes: Vec<u8>,
}

/// The messages of a datagram. A line feed inside a syslog message ends it only if another priority follows.
fn messages(datagram: &[u8], is_syslog: bool) -> impl Iterator<Item = &[u8]> {
    let datagram = datagram.strip_suffix(b"\n").unwrap_or(datagram);
    let ends_a_message = move |end: &usize| !is_syslog || matches!(datagram[end + 1..], [b'<', b'0'..=b'9', ..]);
    let mut start = 0;
    memchr::memchr_iter(b'\n', datagram).filter(ends_a_message).chain([datagram.len()]).map(move |end| {
        let message = &datagram[start..end];
        start = end + 1;
        message
    })
}

impl UdpSource {
    pub fn new(env: &Env, settings: UdpSettings, intake: Arc<Intake>) -> Self {
        let shared = Shared {
            env: env.clone(),
            settings,
            intake,
            stop: CancellationToken::new(),
            socket: Mutex::new(Err(NotListening::NotStarted)),
            queue: Mutex::default(),
            queue_changed: Notify::new(),
        };
        Self { shared: Arc::new(shared), tasks: TaskTracker::new() }
    }
}

impl Shared {
    async fn bind(&self) -> Option<UdpSocket> {
        let (address, socket) = match bind_udp(&self.settings.endpoint).await {
            Ok(socket) => (socket.local_addr(), Some(socket)),
            Err(error) => (Err(error), None),
        };
        *self.socket.lock() = report_bind(&self.intake.name, &self.settings.endpoint, address);
        socket
    }

    async fn listen(&self, mut socket: Option<UdpSocket>) {
        while socket.is_none() && self.stop.run_until_cancelled(sleep(Duration::from_secs(1))).await.is_some() {
            socket = self.bind().await;
        }
        if let Some(socket) = socket {
            self.receive(socket).await;
        }
        self.queue.lock().is_closed = true;
        self.queue_changed.notify_one();
    }

    async fn receive(&self, socket: UdpSocket) {
        let mut buffer = vec![0; LARGEST_DATAGRAM];
        let mut dropped_by_kernel = 0_u32;
        let mut count_kernel_drops = || {
            let total = dropped_datagrams(&socket).unwrap_or(dropped_by_kernel);
            self.count_drops(total.wrapping_sub(std::mem::replace(&mut dropped_by_kernel, total)).into());
        };
        let mut looks = tokio::time::interval(Duration::from_secs(1));
        loop {
            tokio::select! {
                biased;
                () = self.stop.cancelled() => break,
                _ = looks.tick() => count_kernel_drops(),
                Ok((len, sender)) = socket.recv_from(&mut buffer) => {
                    self.enqueue(sender, &buffer[..len]);
                }
            }
        }
        while let Ok((len, sender)) = socket.try_recv_from(&mut buffer)
            && self.enqueue(sender, &buffer[..len])
        {}
        count_kernel_drops();
    }

    /// Returns false if there is no room.
    fn enqueue(&self, sender: SocketAddr, bytes: &[u8]) -> bool {
        let mut queue = self.queue.lock();
        if queue.bytes >= WAITING_DATAGRAMS {
            self.count_drops(1);
            return false;
        }
        queue.bytes += bytes.len() + OVERHEAD;
        let sender = SocketAddr::new(sender.ip().to_canonical(), sender.port());
        queue.datagrams.push(Datagram { sender, bytes: bytes.to_vec() });
        self.queue_changed.notify_one();
        true
    }

    fn count_drops(&self, datagrams: u64) {
        if datagrams > 0 {
            self.intake.stats.dropped_datagrams.add(datagrams);
            self.intake.stats.has_dropped.note(self.env.now_ms());
            tracing::warn!(
                source = self.intake.name,
                "datagrams are dropped, as they come faster than the channel takes them"
            );
        }
    }

    async fn put_all(&self) {
        let names = Names::default();
        loop {
            self.queue_changed.notified().await;
            let (datagrams, is_last) = {
                let mut queue = self.queue.lock();
                (std::mem::take(&mut queue.datagrams), queue.is_closed)
            };
            self.put(datagrams, &names).await;
            if is_last {
                return;
            }
        }
    }

    async fn put(&self, datagrams: Vec<Datagram>, names: &Names) {
        let UdpSettings { format, endpoint } = &self.settings;
        let mut batch = BatchBuilder::default();
        let mut datagrams = datagrams.into_iter().peekable();
        while let Some(Datagram { sender, bytes }) = datagrams.next() {
            let peer = names.peer(&self.env, format, sender, endpoint.port).await;
            let now_ms = self.env.now_ms();
            for message in messages(&bytes, format.is_syslog()) {
                format.add_event(Piece { bytes: message, is_cut: false }, &peer, now_ms, &mut batch);
            }
            self.queue.lock().bytes -= bytes.len() + OVERHEAD;
            if batch.count > 0 && (batch.bytes.len() >= BATCH_OF_LINES || datagrams.peek().is_none()) {
                self.intake.put_only_copy(std::mem::take(&mut batch).finish(), &self.stop).await;
            }
        }
    }
}

#[async_trait::async_trait]
impl Source for UdpSource {
    async fn start(&self) {
        let socket = self.shared.bind().await;
        let shared = self.shared.clone();
        self.shared.env.spawn(self.tasks.track_future(async move { shared.listen(socket).await }));
        let shared = self.shared.clone();
        self.shared.env.spawn(self.tasks.track_future(async move { shared.put_all().await }));
    }

    async fn stop(&self) {
        *self.shared.socket.lock() = Err(NotListening::Stopping);
        self.shared.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    fn obstacle(&self) -> Option<String> {
        self.shared.socket.lock().as_ref().err().map(NotListening::to_string)
    }

    fn address(&self) -> Option<SocketAddr> {
        self.shared.socket.lock().as_ref().ok().copied()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_line_of_a_datagram_is_lost() {
        let split =
            |datagram: &'static [u8], is_syslog| super::messages(datagram, is_syslog).collect::<Vec<_>>().join(&b'|');
        assert_eq!(split(b"a\n\nb\n", false), b"a||b");
        assert_eq!(split(b"<1>a\n  at b\n<2>c\n", true), b"<1>a\n  at b|<2>c");
        assert_eq!(split(b"", false), b"");
    }
}
