//! Which of the registers in a state directory is this collector's.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::app::config::{Agent, File};
use crate::app::pipeline::register::{self, Content, Owner, Register};
use crate::base::disk::RealDisk;

pub fn owner(agent: &Agent, files: &[File]) -> Owner {
    let mut text = crc32fast::Hasher::new();
    for file in files.iter() {
        text.update(&file.bytes);
    }
    Owner {
        agent: agent.name.clone(),
        files: files.iter().filter_map(|file| std::path::absolute(&file.name).ok()).collect(),
        checksum: text.finalize(),
        first_port: agent.first_port().unwrap_or(0),
    }
}

/// How surely a register is this collector's, the surest last.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Likeness {
    EditedFile,
    SamePort,
    SharedJournal,
}

fn likeness(found: &Content, owner: &Owner, agent: &Agent) -> Option<Likeness> {
    let reads_by_itself = agent.sources.iter().any(|source| source.settings.endpoints().is_empty());
    if agent.channels.iter().any(|channel| found.journals.contains_key(&channel.dir)) {
        Some(Likeness::SharedJournal)
    } else if found.owner.agent != owner.agent {
        None
    } else if found.owner.first_port == owner.first_port && (owner.first_port != 0 || !reads_by_itself) {
        Some(Likeness::SamePort)
    } else {
        // The same text with another port is another collector, which gets its port from a variable.
        (found.owner.files == owner.files && found.owner.checksum != owner.checksum).then_some(Likeness::EditedFile)
    }
}

/// Finds this collector's register of journals, and blocks meanwhile. It passes over the registers of running
/// collectors, and begins a new one if none fits.
pub fn register(state_dir: Option<&Path>, owner: &Owner, agent: &Agent) -> io::Result<Register> {
    let folder = state_dir.ok_or_else(|| io::Error::other("there is no home directory"))?.join("collectors");
    let dirs = std::fs::read_dir(&folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut fitting: Vec<_> =
        dirs.filter_map(|dir| Some((likeness(&register::read(&RealDisk, &dir).ok()?, owner, agent)?, dir))).collect();
    fitting.sort();
    // The name is the same at each start, so one that cannot be read is reported and not passed over.
    let files = crc32fast::hash(format!("{:?}", owner.files).as_bytes());
    let new =
        |number| folder.join(format!("{}-{}-{files:08x}-{number}", owner.agent, owner.first_port).replace('/', "_"));
    let unused = (1..)
        .map(new)
        .filter(|dir: &PathBuf| register::read(&RealDisk, dir).map_or(true, |found| found.journals.is_empty()));
    let mut opened =
        fitting.into_iter().rev().map(|(_, dir)| dir).chain(unused).map(|dir| Register::open(Arc::new(RealDisk), &dir));
    opened
        .find(|result| !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock))
        .expect("the names never end")
}
