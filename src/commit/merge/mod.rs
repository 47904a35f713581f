//! Many files in a directory become a few others.
//!
//! `joining` writes the new files, and `replacement` puts them in the place of the old ones, so that no kill, freeze or
//! second actor loses or doubles an event. A replay uses a replacement too, for files that it has made itself.

mod draft;
mod joining;
pub mod names;
mod replacement;
mod room;
mod settling;
mod worker;

pub use joining::{Joined, LeftAlone, Options, Output, join, without_restricted};
pub use replacement::{Replacement, ReplacementError, why_unsafe};
pub use room::Room;
pub use settling::{Decision, OldFile, Record, Site, sites_in, was_taken};
