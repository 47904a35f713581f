//! Takes a batch together with its source's bookmarks. `journal/bookmarks.rs` has the method.

use std::sync::Arc;

use super::shares::{Content, Shares};
use super::{Arrival, Batcher, Part, Refusal};
use crate::journal::{Bookmark, Channel, Origin, Transfer, bookmarks};

impl Batcher {
    /// Returns once the events and the bookmarks are synced. After a refusal, neither is kept.
    pub async fn put_with_bookmarks(
        self: &Arc<Self>,
        parts: Vec<Part>,
        arrival: Arrival,
        bookmarks: Arc<[Bookmark]>,
    ) -> Result<(), Refusal> {
        // A record that carries bookmarks cannot be cancelled, so nobody may ask whether its sender has hung up.
        let arrival = Arrival { bookmarks: Some(bookmarks.clone()), abandoned: None, ..arrival };
        let receipt = self.put(parts, arrival).await?;
        let transfer = receipt.transfer;
        let pending = receipt.publish();
        if let Some(transfer) = transfer {
            bookmarks::commit(self.home(), transfer, &bookmarks, pending).await;
        }
        Ok(())
    }

    /// The journal whose ledger commits a batch of several records.
    fn home(&self) -> &Channel {
        &self.ways[0].inlet.channel
    }

    /// Unless the batch becomes exactly one record, makes all of its records pending, and returns the transfer that will
    /// commit them.
    pub(super) fn make_pending(&self, shares: &mut Shares) -> Option<Transfer> {
        if let ([only], []) = (&shares.required[..], &shares.optional[..])
            && (only.content != Content::Events || self.ways[only.channel].outbox.is_none())
        {
            return None;
        }
        let transfer = Transfer::new(self.home());
        for share in shares.required.iter_mut().chain(shares.optional.iter_mut().flatten()) {
            share.part.origin = Some(Origin::Transfer(transfer));
        }
        Some(transfer)
    }
}
