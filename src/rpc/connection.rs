//! One sender's connection. Calls are run and answered in the order in which they arrive.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsAcceptor;

use super::call::{self, Call, Session};
use super::deflate::Deflated;
use super::frame::frame;
use super::reader::{FrameReader, STALL};
use super::{Sender, Server, Stream, filter};
use crate::event::Batch;

pub async fn serve(server: &Server, socket: TcpStream, peer: SocketAddr, sender: &Sender) {
    let result = match server.stop.run_until_cancelled(open(server, socket, peer)).await {
        Some(Ok(Some(stream))) => converse(server, stream, peer, sender).await,
        Some(Err(error)) => Err(error),
        _ => Ok(()),
    };
    if let Err(error) = result {
        server.stats.bad_connections.add(1);
        tracing::warn!(source = server.name, peer = %peer.ip(), "a connection is closed, because {error}");
    }
}

async fn open(server: &Server, socket: TcpStream, peer: SocketAddr) -> io::Result<Option<Box<dyn Stream>>> {
    let settings = &server.settings;
    if !settings.filter.is_empty() && !is_allowed(server, peer).await {
        server.stats.denied_connections.add(1);
        tracing::warn!(source = server.name, peer = %peer.ip(), "a connection is denied by ipFilterRules");
        return Ok(None);
    }
    // A sender connects when it starts, and may have nothing to say for days.
    let mut first = [0];
    if socket.set_nodelay(true).is_err() || socket.peek(&mut first).await.unwrap_or(0) == 0 {
        return Ok(None);
    }
    // Up to 1.9 Flume compresses and then encrypts. From 1.10 it does the reverse.
    let zlib_outside = settings.deflate && (settings.tls.is_none() || first == [0x78]);
    let mut stream: Box<dyn Stream> =
        if zlib_outside { Box::new(Deflated::new(socket, None)) } else { Box::new(socket) };
    if let Some(tls) = &settings.tls {
        let acceptor = TlsAcceptor::from(server.certificates.current(tls).map_err(io::Error::other)?);
        let secured = timeout(STALL, acceptor.accept(stream)).await.unwrap_or_else(|late| Err(late.into()));
        let failed = |error| {
            io::Error::other(format!(
                "its TLS handshake failed: {error}. Compare ssl, compression-type and the certificates at both ends"
            ))
        };
        stream = Box::new(secured.map_err(failed)?);
    }
    Ok(Some(if settings.deflate && !zlib_outside { Box::new(Deflated::new(stream, None)) } else { stream }))
}

async fn is_allowed(server: &Server, peer: SocketAddr) -> bool {
    let (rules, _turn) = (server.settings.filter.clone(), server.lookups.acquire().await);
    server.env.offload(move || filter::allows(&rules, peer.ip())).await
}

async fn converse(server: &Server, mut stream: Box<dyn Stream>, peer: SocketAddr, sender: &Sender) -> io::Result<()> {
    let (mut frames, mut session) = (FrameReader::new(server.settings.max_frame), Session::default());
    while let Some(request) =
        server.stop.run_until_cancelled(frames.next(&mut stream, &server.budget)).await.transpose()?.flatten()
    {
        let (greeting, call) = session.receive(&request.message, &server.protocols).map_err(io::Error::other)?;
        let stats = &server.stats;
        let (batch, calls, accepted) = match call {
            Call::Append(batch) => (batch, &stats.appends, &stats.appends_accepted),
            Call::AppendBatch(batch) => (batch, &stats.batches, &stats.batches_accepted),
            Call::Nothing => {
                send(&mut stream, &frame(request.serial, &[&greeting])).await?;
                continue;
            }
            Call::Bad(why) => {
                tracing::warn!(source = server.name, peer = %peer.ip(), "a call is refused: {why}");
                send(&mut stream, &frame(request.serial, &[&greeting, &call::error_reply(&why)])).await?;
                continue;
            }
        };
        calls.add(1);
        let taken = put(server, batch, request.began, peer, sender).await;
        accepted.add(taken.into());
        let reply = frame(request.serial, &[&greeting, if taken { call::OK } else { call::FAILED }]);
        drop(request);
        send(&mut stream, &reply).await?;
    }
    Ok(())
}

async fn put(server: &Server, batch: Batch, began: Instant, peer: SocketAddr, sender: &Sender) -> bool {
    let (stats, events, batcher) = (&server.stats, batch.count.into(), server.batcher.lock().clone());
    stats.received.add(events);
    stats.bytes.add(batch.bytes.len() as u64);
    if let Err(refusal) = batcher.put(batch, began).await {
        stats.refused.add(1);
        tracing::warn!(source = server.name, peer = %peer.ip(), "a batch is refused, and its sender will try again: {refusal}");
        return false;
    }
    stats.accepted.add(events);
    sender.events.add(events);
    sender.last_ms.store(server.env.now_ms(), Relaxed);
    true
}

async fn send(stream: &mut Box<dyn Stream>, reply: &[u8]) -> io::Result<()> {
    let write = async {
        stream.write_all(reply).await?;
        stream.flush().await
    };
    let result = timeout(STALL, write).await.unwrap_or_else(|late| Err(late.into()));
    result.map_err(|error| {
        io::Error::other(format!("it did not take a reply ({error}), so it may send that batch a second time"))
    })
}
