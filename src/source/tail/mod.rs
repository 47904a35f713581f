//! The TAILDIR source, which takes each line of growing files once.
//!
//! Each file has a bookmark, which enters the journal together with the file's lines. `identity` says when two files
//! are the same. `survey`, `adoption`, `succession`, `unseen` and `pairing` follow files through rotations, and `reading`
//! makes batches of their lines. They all work on the `Follower`, and block. `task` runs them, and talks to the journal.

mod adoption;
mod archive;
pub mod files;
mod follower;
mod identity;
mod index;
mod losses;
mod names;
mod pairing;
mod position_file;
mod reading;
mod relatives;
mod settings;
mod succession;
mod survey;
mod suspect;
mod task;
mod unseen;
mod watch;

pub use files::RealFiles;
pub use settings::{Group, Settings};
pub use task::TailSource;
