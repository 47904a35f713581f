//! Parquet files.
//!
//! A [`Table`] makes a [`Row`] of each event as it arrives, so that one that does not fit is rejected alone. Once there
//! are enough rows for a row group, or the file rolls, an [`Assembler`] sorts their cells into columns.

mod assemble;
mod cells;
mod changes;
mod columns;
mod infer;
pub(super) mod join;
mod mapping;
mod read;
mod row;
mod scalar;
mod table;
#[cfg(test)]
mod tests;
mod value;

pub use assemble::{Assembler, Compression, EncodedRowGroup, File, Options, RowGroup};
pub use changes::Clash;
pub use columns::{BadColumns, Column, Columns, MAX_LEAVES, Scalar, Type};
pub use infer::Survey;
pub use mapping::{DEFAULT_REST, HeaderColumn, Input, Mapping, Misfit, TimeColumn, TimeFormat, Timestamps};
pub use read::{START, first_row, read};
pub use row::Row;
pub use table::Table;
