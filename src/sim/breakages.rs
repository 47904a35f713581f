//! Shows that the simulation has teeth.
//!
//! Each order that the promises rest on says that one step must have happened before the next begins. A fake that only
//! pretends to take the first step has the same effect as code that swaps the two, and a seed must then fail.

use super::chaos::{Feed, run_seed};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Breakage {
    /// A sender is answered before its batch is on disk.
    SegmentIsNotSynced,
    /// A sender is refused, and its batch stays in the journal.
    FailedAppendIsKept,
    /// Reply marks that have missed a write stay for the next start.
    MarksAreNotVoided,
    /// A copy of reply marks cannot be told from the file itself.
    CopiedMarksLookWhole,
    /// A file is created, truncated or renamed before the ledger says so.
    LedgerIsWrittenLate,
    LedgerIsNotSynced,
    /// Events count as delivered before they are safe in their file.
    FileIsNotSynced,
    CloseIsNotSynced,
    WritebackIsNotAwaited,
    /// A period is complete before its files have their final names.
    FileIsRenamedLate,
    /// The ledger forgets an upload that still holds parts.
    UploadIsNotAborted,
    /// A pending record is settled while its commit can still take effect.
    OldCommitIsNotFenced,
    /// A commit does not say how far each journal has come.
    CommitHasNoEntries,
    /// A sender takes lines that their own log may still lose.
    LogIsNotSynced,
}

fn assert_caught(breakage: Breakage) {
    let is_of_kafka = matches!(breakage, Breakage::OldCommitIsNotFenced | Breakage::CommitHasNoEntries);
    let feed = if is_of_kafka { Feed::Kafka } else { Feed::Senders };
    let seed = (0..3000).find(|seed| std::panic::catch_unwind(|| run_seed(*seed, feed, Some(breakage))).is_err());
    println!("{breakage:?} fails with seed {}", seed.unwrap_or_else(|| panic!("no seed catches {breakage:?}")));
}

#[test]
fn an_answer_before_the_sync_is_caught() {
    assert_caught(Breakage::SegmentIsNotSynced);
}

#[test]
fn a_refused_batch_that_is_kept_is_caught() {
    assert_caught(Breakage::FailedAppendIsKept);
}

#[test]
fn reply_marks_that_are_out_of_date_and_trusted_are_caught() {
    assert_caught(Breakage::MarksAreNotVoided);
    assert_caught(Breakage::CopiedMarksLookWhole);
}

#[test]
fn a_step_before_the_save_of_the_ledger_is_caught() {
    assert_caught(Breakage::LedgerIsWrittenLate);
    assert_caught(Breakage::LedgerIsNotSynced);
}

#[test]
fn delivery_before_the_sync_is_caught() {
    assert_caught(Breakage::FileIsNotSynced);
    assert_caught(Breakage::CloseIsNotSynced);
    assert_caught(Breakage::WritebackIsNotAwaited);
}

#[test]
fn a_marker_before_the_rename_is_caught() {
    assert_caught(Breakage::FileIsRenamedLate);
}

#[test]
fn an_upload_that_is_left_is_caught() {
    assert_caught(Breakage::UploadIsNotAborted);
}

#[test]
fn a_record_that_is_settled_without_proof_is_caught() {
    assert_caught(Breakage::OldCommitIsNotFenced);
    assert_caught(Breakage::CommitHasNoEntries);
}
