//! The work of the commands that run without a collector.
//!
//! A tool touches stores and journals, and prints what it does. `app` reads its arguments and its configuration.

pub mod directories;
pub mod expired;
pub mod files;
pub mod import;
pub mod mark;
pub mod marked_path;
pub mod merge;
pub mod output;
pub mod recover;
pub mod signals;
pub mod verify;
