//! The units that a file has staged, and their way from there into the store.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use bytes::Bytes;

use super::pool::Context;
use crate::commit::PendingFile;
use crate::format::parquet::Assembler;
use crate::journal::ledger::{Counts, Fill};
use crate::journal::{Channel, Staged};
use crate::limits::UNSYNCED_AT_CLOSE;
use crate::store::{Error, Kind, Result};

pub struct Gathered {
    pub units: Staged,
    pub counts: Counts,
    /// Of the whole file, with these units.
    pub fill: Fill,
}

impl Gathered {
    pub fn new(channel: &Arc<Channel>) -> Self {
        Self { units: Staged::new(channel), counts: Counts::default(), fill: Fill::default() }
    }
}

pub fn cannot_encode(error: io::Error) -> Error {
    Error::refused(Kind::File, format!("cannot encode: {error}"))
}

/// Moves all that is gathered into the pending file. After an error, its events are still in `gathered`.
///
/// The result is the file's turn at the memory for writing. The store may need that until the next sync or the close.
pub async fn write<'a>(
    context: &'a Arc<Context>,
    gathered: &mut Option<Gathered>,
    assembler: Option<Assembler>,
    pending: &mut PendingFile,
) -> Result<Option<impl Sized + use<'a>>> {
    let (Some(Gathered { units, .. }), sizes) = (gathered.as_mut(), context.channel.env.sizes) else { return Ok(None) };
    // A piece needs twice its size, and a file gets half of the sink's memory, so one that stalls leaves room for others.
    let groups_at_once = (sizes.writing / 4 / sizes.row_group).clamp(1, context.pool.cores);
    let largest =
        if assembler.is_some() { groups_at_once * sizes.row_group } else { sizes.part.max(UNSYNCED_AT_CLOSE) };
    let memory = context.memory_for_writing(2 * units.len().min(largest as u64) as u32).await;
    match assembler {
        Some(assembler) => write_row_groups(context, units, assembler, groups_at_once, pending).await?,
        None => {
            while let Some(unit) = units.next().await {
                put(context, unit, pending).await?;
            }
        }
    }
    if let Some(Gathered { units, counts, fill }) = gathered.take() {
        pending.holds(units.into_claim().await, &counts, fill);
    }
    Ok(Some(memory))
}

async fn put(context: &Context, bytes: Bytes, pending: &mut PendingFile) -> Result<()> {
    context.handle.stats.bytes.add(bytes.len() as u64);
    pending.write_staged(bytes).await
}

/// They are encoded side by side, and written in order.
async fn write_row_groups(
    context: &Arc<Context>,
    units: &mut Staged,
    assembler: Assembler,
    at_once: usize,
    pending: &mut PendingFile,
) -> Result<()> {
    let (mut file, mut encoding) = (assembler.begin().map_err(cannot_encode)?, VecDeque::new());
    loop {
        while encoding.len() < at_once && !units.is_empty() {
            let (mut rows, mut bytes) = (Vec::new(), 0);
            while bytes < context.channel.env.sizes.row_group
                && let Some(unit) = units.next().await
            {
                bytes += unit.len();
                rows.push(unit);
            }
            let group = file.row_group(rows);
            encoding.push_back(context.compute(move || group.encode()));
        }
        let Some(next) = encoding.pop_front() else { break };
        let encoded = next.await.unwrap_or_else(|closed| Err(io::Error::other(closed)));
        put(context, encoded.and_then(|group| file.append(group)).map_err(cannot_encode)?.into(), pending).await?;
    }
    put(context, file.finish().map_err(cannot_encode)?.into(), pending).await
}
