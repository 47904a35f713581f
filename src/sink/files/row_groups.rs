//! A Parquet file between its first row group and its footer.

use bytes::Bytes;

use super::buffer::cannot_encode;
use crate::format::parquet::{Assembler, EncodedRowGroup, File, RowGroup};
use crate::journal::{Claim, Unit};
use crate::store::Result;

/// A Parquet file is safe only as a whole. So the claim on all its events stays here, and leaves with the footer.
pub struct RowGroups {
    pub assembler: Assembler,
    /// `None` until the first row group, as most open files have none yet.
    file: Option<File>,
    events: Claim,
}

impl RowGroups {
    pub fn new(assembler: Assembler, empty_claim: Claim) -> Self {
        Self { assembler, file: None, events: empty_claim }
    }

    fn file(&mut self) -> Result<&mut File> {
        let file = match self.file.take() {
            Some(file) => file,
            None => self.assembler.begin().map_err(cannot_encode)?,
        };
        Ok(self.file.insert(file))
    }

    /// Makes a row group of these units, which any thread can then encode.
    pub fn gather(&mut self, units: Vec<Unit>) -> Result<RowGroup> {
        let rows = units.into_iter().flat_map(|unit| unit.open_into(&mut self.events)).collect();
        Ok(self.file()?.row_group(rows))
    }

    /// Returns the next bytes of the file.
    pub fn append(&mut self, group: EncodedRowGroup) -> Result<Bytes> {
        Ok(self.file()?.append(group).map_err(cannot_encode)?.into())
    }

    /// Returns the last bytes of the file, with the claim on all its events.
    pub fn finish(&mut self) -> Result<Unit> {
        self.file()?;
        let footer = self.file.take().expect("the file has just been begun").finish().map_err(cannot_encode)?;
        Ok(Unit::new(vec![footer.into()], self.events.take()))
    }
}
