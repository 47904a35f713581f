//! The Unix socket for whatever shows events or changes state. A request is one line of JSON, and so is each answer.

use std::io::{self, BufRead, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use super::descriptors::{SPARES, spare_descriptor};
use super::request::{self, Request};
use super::{Monitor, rejects};

const FOLDER: &str = "control";
const PATIENCE: Duration = Duration::from_secs(10);
/// How often a waiting `drain` is told the state.
const REFRESH: Duration = Duration::from_millis(100);

/// Removes the socket when it is dropped.
pub struct Socket(PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// The sockets in a state directory, of running collectors and of killed ones.
fn sockets(state_dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths =
        std::fs::read_dir(state_dir.join(FOLDER))?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "sock"));
    paths.sort();
    Ok(paths)
}

pub fn listen(monitor: Arc<Monitor>, state_dir: &Path) -> io::Result<Socket> {
    let folder = state_dir.join(FOLDER);
    crate::base::disk::create_dirs(&folder, 0o700)?;
    // Before the bind, so that the socket is never open to others.
    std::fs::set_permissions(&folder, std::fs::Permissions::from_mode(0o700))?;
    let dead = |path: &PathBuf| {
        std::os::unix::net::UnixStream::connect(path)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    };
    for path in sockets(state_dir)?.into_iter().filter(dead) {
        drop(Socket(path));
    }
    let path = folder.join(format!("{}-{}.sock", monitor.agent.replace('/', "_"), std::process::id()));
    let listener = UnixListener::bind(&path)?;
    std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o600))?;
    tokio::spawn(accept(monitor, listener));
    Ok(Socket(path))
}

async fn accept(monitor: Arc<Monitor>, listener: UnixListener) {
    let spares = Arc::new(Mutex::new(Vec::new()));
    let refill = |spares: &Mutex<Vec<OwnedFd>>| {
        let mut spares = spares.lock();
        let missing = SPARES - spares.len();
        spares.extend((0..missing).map_while(|_| spare_descriptor().ok()));
    };
    loop {
        refill(&spares);
        let accepted = listener.accept().await.ok().or_else(|| {
            spares.lock().pop();
            listener.accept().now_or_never()?.ok()
        });
        let monitor = monitor.clone();
        let spares = spares.clone();
        match accepted {
            Some((stream, _)) => drop(tokio::spawn(answer(monitor, stream).map(move |_| refill(&spares)))),
            None => {
                refill(&spares);
                tokio::time::sleep(REFRESH).await;
            }
        }
    }
}

async fn answer(monitor: Arc<Monitor>, mut stream: UnixStream) -> io::Result<()> {
    let mut request = String::new();
    tokio::time::timeout(PATIENCE, BufReader::new((&mut stream).take(request::MAX_BYTES)).read_line(&mut request))
        .await??;
    match serde_json::from_str(&request)? {
        Request::Status => send_report(&mut stream, &monitor).await,
        Request::Drain => {
            let watching = monitor.drain_watchers.token();
            monitor.drain.cancel();
            while !monitor.drained.is_cancelled() {
                let started = Instant::now();
                send_report(&mut stream, &monitor).await?;
                // A report lists every file, and with thousands of them must not take the drain's time.
                let pause = (started.elapsed() * 20).clamp(REFRESH, REFRESH * 20);
                monitor.drained.run_until_cancelled(tokio::time::sleep(pause)).await;
            }
            send_report(&mut stream, &monitor).await?;
            drop(watching);
            // The end of the stream says that the process has ended.
            std::future::pending().await
        }
        Request::Resend => send(&mut stream, &monitor.pipeline.resend()).await,
        Request::Tail(filter) => {
            let mut samples = monitor.pipeline.pool.tap.watch(filter);
            loop {
                tokio::select! {
                    Some(sample) = samples.recv() => send(&mut stream, &sample).await?,
                    _ = stream.read_u8() => return Ok(()),
                }
            }
        }
        Request::SurveyStore { journal, choice, samples } => {
            send(&mut stream, &rejects::survey(&monitor, &journal, choice, samples).await).await
        }
        Request::ChangeRejects { journal, order, patience_seconds } => {
            let patience = Duration::from_secs(patience_seconds.into());
            send(&mut stream, &rejects::change(&monitor, &journal, order, patience).await).await
        }
    }
}

/// Sends the status with the secrets of URLs hidden, as any error in it may quote a URL.
async fn send_report(stream: &mut UnixStream, monitor: &Monitor) -> io::Result<()> {
    let mut report = serde_json::to_value(monitor.report())?;
    crate::base::secrets::hide_in_json(&mut report);
    send(stream, &report).await
}

async fn send(stream: &mut UnixStream, value: &impl Serialize) -> io::Result<()> {
    stream.write_all((serde_json::to_string(value)? + "\n").as_bytes()).await
}

/// A running collector, from the command line.
pub struct Peer {
    /// Agent and process id.
    pub name: String,
    path: PathBuf,
}

impl Peer {
    pub fn all(state_dir: &Path) -> io::Result<Vec<Self>> {
        let live = sockets(state_dir)?.into_iter().filter(|path| std::os::unix::net::UnixStream::connect(path).is_ok());
        Ok(live
            .map(|path| Self { name: path.file_stem().unwrap_or_default().to_string_lossy().into_owned(), path })
            .collect())
    }

    pub fn ask<T: DeserializeOwned>(
        &self,
        request: &Request,
    ) -> io::Result<impl Iterator<Item = io::Result<T>> + use<T>> {
        let mut stream = std::os::unix::net::UnixStream::connect(&self.path)?;
        let patience = match request {
            Request::Status => Some(PATIENCE),
            Request::Drain => Some(PATIENCE * 6),
            _ => None,
        };
        stream.set_read_timeout(patience)?;
        writeln!(stream, "{}", serde_json::to_string(request)?)?;
        let name = self.name.clone();
        let of_another_release = move |error: serde_json::Error| match error.classify() {
            serde_json::error::Category::Data => io::Error::other(format!(
                "collector {name} runs another release, whose answer this one cannot read. Use the binary that it was started with"
            )),
            _ => error.into(),
        };
        let answers = io::BufReader::new(stream).lines();
        Ok(answers.map(move |line| serde_json::from_str(&line?).map_err(&of_another_release)))
    }

    pub fn report(&self) -> io::Result<super::Report> {
        let answer = self.ask(&Request::Status)?.next().unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into()));
        answer.map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::Error::other(format!(
                "collector {} does not answer in {PATIENCE:?}. It is stopped, or starved of memory or CPU",
                self.name
            )),
            _ => error,
        })
    }
}
