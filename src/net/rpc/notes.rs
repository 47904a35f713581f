//! What two Millponds tell each other in the metadata of a call and of its reply. Flume ignores that metadata.
//!
//! Each note is JSON, under the key `millpond`. `docs/maintainers/formats.md` describes the fields.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::avro::{self, Malformed, Reader};

const KEY: &[u8] = b"millpond";
const MAX_BYTES: usize = 4096;

/// What a sender says with each call. A call without events brings only this note.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SenderNote {
    /// The sender's host name, and the id of its channel's journal.
    pub name: String,
    pub run: Run,
    /// Set if the call has events, and the sender knows that it talks to a Millpond.
    pub batch: Option<BatchId>,
    /// Collectors have all that the sender's sources had up to this time.
    pub read_until_ms: Option<i64>,
    /// The events that no collector has confirmed yet.
    pub backlog: u64,
    /// How many things need a person on the sender.
    pub faults: u64,
    /// The sender passes on events from other agents, and cannot tell how far those have come.
    pub is_relay: bool,
    /// The sender has been drained, and will not come back.
    pub has_ended: bool,
}

/// One run of a sender. It shows a collector that a sender was cloned or restored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// A random number that is stored with the sender's journal.
    pub sender: u64,
    /// A random number for this run.
    pub id: u64,
    /// Each earlier run of the sender has used only lower serial numbers.
    pub first_serial: u64,
}

/// A batch that is sent again has the same id, and the same events.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BatchId {
    /// A random number for a series of batches, of which each is sent only once the one before has been answered. So
    /// only the last batch of a series can come again.
    pub series: u64,
    pub serial: u64,
}

/// What a collector says in its reply to a [`SenderNote`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CollectorNote {
    /// A random number that is stored with the collector's memory of the batches that it has taken.
    pub collector: u64,
    pub max_frame: usize,
    /// The sender has reused its numbers, and should choose new ones.
    pub sender_is_copy: bool,
}

/// Writes the metadata of a call or of a reply.
pub fn put(out: &mut Vec<u8>, note: Option<&impl Serialize>) {
    let json = note.map(|note| serde_json::to_vec(note).expect("a note has only text and numbers"));
    avro::put_map(out, json.map(|json| (KEY, json)).as_slice());
}

/// Reads the metadata of a call or of a reply. A note that is not understood counts as none, as in Flume.
pub fn read<T: DeserializeOwned>(reader: &mut Reader) -> Result<Option<T>, Malformed> {
    let mut json = None;
    reader.map(|key, value| {
        if key == KEY && value.len() <= MAX_BYTES {
            json = Some(value);
        }
    })?;
    Ok(json.and_then(|json| serde_json::from_slice(json).ok()))
}
