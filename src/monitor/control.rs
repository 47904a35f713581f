//! The Unix socket for whatever shows events or changes state. A request is one word; the answers are lines of JSON.

use std::io::{self, BufRead, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::broadcast::error::RecvError;

use super::Monitor;

const FOLDER: &str = "control";
const PATIENCE: Duration = Duration::from_secs(10);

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
    crate::disk::create_dirs(&folder, 0o700)?;
    // Before the bind, so that the socket is never open to others.
    std::fs::set_permissions(&folder, std::fs::Permissions::from_mode(0o700))?;
    let dead = |path: &PathBuf| {
        std::os::unix::net::UnixStream::connect(path)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    };
    sockets(state_dir)?.into_iter().filter(dead).for_each(|path| drop(Socket(path)));
    let path = folder.join(format!("{}-{}.sock", monitor.agent.replace('/', "_"), std::process::id()));
    let listener = UnixListener::bind(&path)?;
    std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o600))?;
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(answer(monitor.clone(), stream))),
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    });
    Ok(Socket(path))
}

async fn answer(monitor: Arc<Monitor>, mut stream: UnixStream) -> io::Result<()> {
    let mut request = String::new();
    tokio::time::timeout(PATIENCE, BufReader::new((&mut stream).take(64)).read_line(&mut request)).await??;
    match request.trim() {
        "status" => send(&mut stream, &monitor.report()).await,
        "drain" => {
            monitor.drain.cancel();
            loop {
                send(&mut stream, &monitor.report()).await?;
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
        "tail" => {
            let mut samples = monitor.pipeline.pool.tap.watch();
            loop {
                tokio::select! {
                    sample = samples.recv() => match sample {
                        Ok(sample) => send(&mut stream, &sample).await?,
                        Err(RecvError::Lagged(_)) => {}
                        Err(RecvError::Closed) => return Ok(()),
                    },
                    _ = stream.read_u8() => return Ok(()),
                }
            }
        }
        _ => Ok(()),
    }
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

    pub fn ask<T: DeserializeOwned>(&self, request: &str) -> io::Result<impl Iterator<Item = io::Result<T>> + use<T>> {
        let mut stream = std::os::unix::net::UnixStream::connect(&self.path)?;
        stream.set_read_timeout((request != "tail").then_some(PATIENCE * 6))?;
        writeln!(stream, "{request}")?;
        Ok(io::BufReader::new(stream).lines().map(|line| Ok(serde_json::from_str(&line?)?)))
    }

    pub fn report(&self) -> io::Result<super::Report> {
        self.ask("status")?.next().unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into()))
    }
}
