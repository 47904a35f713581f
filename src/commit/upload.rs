//! The steps that put a file into an object store. Each may be repeated after a crash, and after a call whose outcome
//! is unknown.
//!
//! Every file is an upload in parts, however small. A single PUT that has timed out can be neither stopped nor repeated
//! without the same bytes. The completion of an upload can be repeated at any time, by its id alone.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::fate::Fate;
use super::merge::was_taken;
use crate::base::limits::{UPLOAD_SETTLES, UPLOAD_STALE};
use crate::base::path::{join_path, split_path};
use crate::journal::{Channel, Closed, Empty, FileId, Saved, Stage};
use crate::store::{Error, Kind, Object, Objects, Result};

/// Sends the parts of one object. No reader sees them until [`complete`].
pub struct Uploader {
    channel: Arc<Channel>,
    objects: Objects,
    file: FileId,
    path: String,
    id: String,
    begun: Instant,
    /// The bytes that wait for the next part. They are less than a part.
    unsent: VecDeque<Bytes>,
    unsent_len: usize,
    parts: Vec<String>,
}

impl Uploader {
    /// The upload begins long before its first byte, so that a forbidden prefix shows at once.
    pub async fn begin(channel: &Arc<Channel>, objects: Objects, file: &Saved<Empty>) -> Result<Self> {
        let id = begin(channel, &objects, file.id, &file.path).await?;
        Ok(Self {
            channel: channel.clone(),
            objects,
            file: file.id,
            path: file.path.clone(),
            id,
            begun: Instant::now(),
            unsent: VecDeque::new(),
            unsent_len: 0,
            parts: Vec::new(),
        })
    }

    pub async fn write(&mut self, bytes: Bytes) -> Result<()> {
        self.unsent_len += bytes.len();
        self.unsent.push_back(bytes);
        let part = self.channel.env.sizes.part;
        if self.unsent_len < part {
            return Ok(());
        }
        while self.unsent_len >= part {
            self.send(part).await?;
        }
        // The rest may wait for long, and as a slice it would keep a whole large event in memory.
        for rest in &mut self.unsent {
            *rest = Bytes::copy_from_slice(rest);
        }
        Ok(())
    }

    /// Returns the tags of all parts.
    pub async fn close(&mut self) -> Result<Vec<String>> {
        if self.unsent_len > 0 {
            self.send(self.unsent_len).await?;
        }
        // On a store that drops metadata, only this check tells the object from one that had the name before.
        if self.objects.head(&self.path).await?.is_some() {
            return Err(Error::refused(Kind::File, "another writer has its name"));
        }
        Ok(std::mem::take(&mut self.parts))
    }

    async fn send(&mut self, len: usize) -> Result<()> {
        if self.parts.is_empty() && self.begun.elapsed() > UPLOAD_STALE {
            self.objects.abort(&self.path, &self.id).await?;
            self.id = begin(&self.channel, &self.objects, self.file, &self.path).await?;
        }
        let mut part = Vec::new();
        let mut missing = len;
        while missing > 0
            && let Some(next) = self.unsent.front_mut()
        {
            let piece = next.split_to(missing.min(next.len()));
            missing -= piece.len();
            part.push(piece);
            self.unsent.pop_front_if(|rest| rest.is_empty());
        }
        self.unsent_len -= len;
        self.parts.push(self.objects.put_part(&self.path, &self.id, self.parts.len(), part).await?);
        Ok(())
    }
}

/// The id is on disk before any part is sent. So an upload that the ledger does not know holds nothing.
async fn begin(channel: &Channel, objects: &Objects, file: FileId, path: &str) -> Result<String> {
    let id = objects.begin_upload(path).await?;
    channel.files().upload_begun(file, id.clone());
    channel.save().await;
    Ok(id)
}

/// Removes an upload to which no event is bound, and whose completion nobody has asked for; or an object whose events
/// have been taken back.
pub async fn abort(channel: &Channel, objects: &Objects, file: &Saved<Empty>) -> Result<()> {
    if let Some(upload) = &file.upload {
        objects.abort(&file.path, &upload.id).await?;
    } else if file.stage == Stage::Open {
        objects.delete(&file.path).await?;
    }
    channel.files().empty_file_gone(file.id);
    Ok(())
}

/// Makes the object appear. Its events are delivered once it is seen there with its whole length, whatever the store has
/// answered. They go back to waiting only if the upload has ended without that.
pub async fn complete(objects: &Objects, file: &Saved<Closed>) -> Result<Fate> {
    let path = &file.path;
    let upload = file.upload.as_ref().ok_or_else(|| Error::refused(Kind::File, "the ledger has no upload for it"))?;
    // A completion would replace whatever has the name.
    let mut found = objects.head(path).await?;
    let mut is_completed = false;
    if found.is_none() {
        match objects.complete(path, &upload.id, &upload.parts).await {
            Ok(()) => is_completed = true,
            Err(error) if error.kind == Kind::Missing => {}
            Err(error) => return Err(error),
        }
    }
    let judge = |object: &Object| judge(object, &upload.id, file.whole_len(), is_completed);
    if is_completed {
        found = objects.head(path).await?;
        if found.as_ref().map(judge) == Some(Found::Whole) {
            return Ok(Fate::Kept);
        }
    }
    objects.abort(path, &upload.id).await?;
    if found.is_none() {
        // The server may still be working on a completion.
        sleep(UPLOAD_SETTLES).await;
        found = objects.find(path).await?;
        if found.is_none()
            && (objects.head(&taken_marker(path)).await?.is_some() || was_taken(objects.store(), path).await?)
        {
            return Ok(Fate::Kept);
        }
    }
    let why = match found.as_ref().map(judge) {
        Some(Found::Whole) => return Ok(Fate::Kept),
        Some(Found::Damaged) => {
            objects.delete(path).await?;
            "the store has made an object of the wrong length, which is deleted"
        }
        Some(Found::Foreign) => "another writer has its name",
        None => "the store has dropped its upload, or someone has moved the object away at once",
    };
    Ok(Fate::Lost { why: why.to_owned() })
}

/// A collector that takes a file of rejects back for a retry leaves this beside it. It tells the writer, which may not have
/// seen the object yet, that the object was there.
pub fn taken_marker(path: &str) -> String {
    let (directory, name) = split_path(path);
    join_path(directory, &format!(".{name}.taken"))
}

#[derive(Debug, PartialEq)]
enum Found {
    Whole,
    Damaged,
    Foreign,
}

/// The name has the journal's id, and was free when the last part was sent. So an object without a token, but of the right
/// length, is this upload's. `is_completed` is set if the store has just accepted the completion.
fn judge(object: &Object, upload: &str, len: u64, is_completed: bool) -> Found {
    match &object.token {
        Some(token) if !upload.starts_with(token) => Found::Foreign,
        _ if object.len == len => Found::Whole,
        Some(_) => Found::Damaged,
        None if is_completed => Found::Damaged,
        // Nothing proves that it is this upload's, so it must not be deleted.
        None => Found::Foreign,
    }
}
