//! Parquet files.
//!
//! A [`Table`] makes a [`Row`] of each event as it arrives, so that one that does not fit is rejected alone. Rows are
//! staged, and at the roll an [`Assembler`] sorts their cells into columns.

mod assemble;
mod columns;
mod infer;
mod read;
mod row;
mod scalar;
#[cfg(test)]
mod tests;
mod value;

pub use assemble::{Assembler, Compression, Options};
pub use columns::{BadColumns, Columns};
pub use infer::Survey;
pub use read::{START, first_row, read};
pub use row::{HeaderColumn, Input, Mapping, Misfit, Row, RowView, Rows, Table};
