//! The journals that one collector has used and not emptied, so that a change of configuration strands no event.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::base::disk::{Directory, Disk};

const FILE: &str = "journals.json";

/// Stored as JSON; `docs/maintainers/formats.md` describes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Content {
    pub owner: Owner,
    /// The collector's journals, by their directories.
    pub journals: BTreeMap<PathBuf, Journal>,
}

/// What tells apart the collectors that share a state directory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub agent: String,
    pub files: Vec<PathBuf>,
    /// The checksum of the text of the configuration files.
    pub checksum: u32,
    pub first_port: u16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Journal {
    pub channel: String,
    pub durable: bool,
    pub id: String,
    /// The collector stopped with nothing in it, so nothing is lost if it disappears.
    pub empty: bool,
}

/// The file in which a collector notes its journals. The methods block. Its directory stays locked for as long as the
/// value lives.
pub struct Register {
    disk: Arc<dyn Disk>,
    dir: PathBuf,
    directory: Arc<dyn Directory>,
}

pub fn read(disk: &dyn Disk, dir: &Path) -> io::Result<Content> {
    match disk.open(&dir.join(FILE)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Content::default()),
        file => {
            let file = file?;
            Ok(serde_json::from_slice(&file.read(0, file.size()? as usize)?)?)
        }
    }
}

impl Register {
    /// `WouldBlock` if another collector has it.
    pub fn open(disk: Arc<dyn Disk>, dir: &Path) -> io::Result<Self> {
        Ok(Self { directory: disk.lock(dir)?, disk, dir: dir.to_owned() })
    }

    pub fn path(&self) -> PathBuf {
        self.dir.join(FILE)
    }

    pub fn read(&self) -> io::Result<Content> {
        read(&*self.disk, &self.dir)
    }

    pub fn write(&self, content: &Content) -> io::Result<()> {
        let draft = self.path().with_extension("new");
        let json = serde_json::to_vec_pretty(content)?;
        let file = self.disk.create(&draft)?;
        file.write(0, &[&json])?;
        file.truncate(json.len() as u64)?;
        file.sync()?;
        self.disk.rename(&draft, &self.path())?;
        self.directory.sync()
    }
}

/// The register as it should be, and whether the disk has it so.
#[derive(Default)]
pub struct Remembered {
    pub register: Option<Arc<Register>>,
    pub wanted: Content,
    pub saved: Content,
    /// Why the register cannot be read or written.
    pub error: Option<String>,
    /// Why some of its journals cannot be opened.
    pub unopened: BTreeMap<PathBuf, String>,
}

impl Remembered {
    /// Reads the register, and blocks meanwhile. A register that cannot be read is left as it is.
    pub fn new(register: io::Result<Register>) -> Self {
        let read = |register: Register| match register.read() {
            Ok(content) => Ok((register, content)),
            Err(error) => Err(io::Error::other(format!("{}: {error}", register.path().display()))),
        };
        match register.and_then(read) {
            Ok((register, saved)) => {
                Self { register: Some(register.into()), wanted: saved.clone(), saved, ..Self::default() }
            }
            Err(error) => Self { error: Some(cannot_keep(&error)), ..Self::default() },
        }
    }

    /// Without a register the collector runs all the same, and `status` says what that risks.
    pub fn admits(&self, dir: &Path) -> bool {
        self.register.is_none() || self.saved.journals.contains_key(dir)
    }

    /// What is to be written now, if anything.
    pub fn unsaved(&self) -> Option<(Arc<Register>, Content)> {
        let is_due = self.wanted != self.saved || self.error.is_some();
        Some((self.register.clone().filter(|_| is_due)?, self.wanted.clone()))
    }

    pub fn written(&mut self, content: Content, result: io::Result<()>) {
        self.error = result.as_ref().err().map(cannot_keep);
        match result {
            Ok(()) => self.saved = content,
            // The disk may have either.
            Err(_) => self.saved.journals.retain(|dir, _| content.journals.contains_key(dir)),
        }
    }

    pub fn faults(&self) -> Vec<String> {
        self.error.iter().chain(self.unopened.values()).cloned().collect()
    }
}

fn cannot_keep(error: &io::Error) -> String {
    let text = format!(
        "the list of this collector's journals cannot be kept, so a change of channels may strand events: {error}. Fix that, or name another directory with --state-dir"
    );
    tracing::error!("{text}");
    text
}
