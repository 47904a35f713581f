//! The reject file: events that can never be written, one JSON object to a line, beside the journal.

use std::io;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Channel, Owned};
use crate::disk::Disk;
use crate::event::JsonEvent;

pub const REJECT_FILE: &str = "rejects.jsonl";

#[derive(Serialize, Deserialize, Debug)]
pub struct Reject {
    pub received: String,
    pub sink: String,
    pub reason: String,
    #[serde(flatten)]
    pub event: JsonEvent,
}

/// Undoes an append that the ledger does not know to have ended. Returns the file's length.
pub(super) fn settle(disk: &dyn Disk, dir: &Path, len_before: Option<u64>) -> io::Result<u64> {
    let path = dir.join(REJECT_FILE);
    let size = match disk.open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(0),
        file => file?.size()?,
    };
    // Also if the length is right: an earlier cut may not have been synced.
    let Some(len) = len_before.map(|len| len.min(size)) else { return Ok(size) };
    let file = disk.create(&path)?;
    file.truncate(len)?;
    file.sync().map(|()| len)
}

impl Channel {
    /// Appends the lines, and counts their events as delivered. The file is opened anew, as operators move it away.
    pub async fn reject(self: &Arc<Self>, lines: Vec<u8>, events: &mut Owned) -> io::Result<()> {
        let (_turn, lines) = (self.rejecting.lock().await, Bytes::from(lines));
        loop {
            let (channel, unfinished) = (self.clone(), self.ledger(|ledger| ledger.rejects_len));
            let len = self.env.offload(move || settle(&*channel.env.disk, &channel.dir, unfinished)).await?;
            self.amend(|ledger| ledger.rejects_len = Some(len));
            self.save().await;
            let (channel, lines) = (self.clone(), lines.clone());
            if self.env.offload(move || channel.append_rejects(len, &lines)).await? {
                self.stats.rejected.add(events.deliver(|ledger| ledger.rejects_len = None));
                return Ok(());
            }
        }
    }

    /// False if the file has been moved away since it had this length.
    fn append_rejects(&self, len: u64, lines: &[u8]) -> io::Result<bool> {
        let file = self.env.disk.create(&self.dir.join(REJECT_FILE))?;
        if file.size()? != len {
            return Ok(false);
        }
        file.write(len, &[lines]).inspect_err(|_| drop(file.truncate(len)))?;
        file.sync()?;
        self.directory.sync().map(|()| true)
    }
}
