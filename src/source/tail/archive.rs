//! Reads a gzip file as the log that it was made of. A log may be rotated and compressed while Millpond is stopped.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::read::MultiGzDecoder;

use super::files::{Files, OpenFile, Stat};
use super::identity::COMPARED;

pub struct Archive {
    files: Arc<dyn Files>,
    path: PathBuf,
    /// Its length is that of the log.
    stat: Stat,
    head: Vec<u8>,
    decoder: Decoder,
    /// The bytes that the decoder has given last, as reads overlap.
    recent: Vec<u8>,
    /// The offset behind those bytes.
    end: u64,
}

type Decoder = MultiGzDecoder<Sequential>;

struct Sequential {
    file: Box<dyn OpenFile>,
    offset: u64,
}

impl Read for Sequential {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let bytes = self.file.read(self.offset, out.len())?;
        out[..bytes.len()].copy_from_slice(&bytes);
        self.offset += bytes.len() as u64;
        Ok(bytes.len())
    }
}

fn decoder(files: &dyn Files, path: &Path) -> io::Result<Decoder> {
    Ok(MultiGzDecoder::new(Sequential { file: files.open(path)?, offset: 0 }))
}

impl Archive {
    /// Reads the whole file once, and so fails for one that is damaged or still being written.
    pub fn open(files: &Arc<dyn Files>, path: &Path) -> io::Result<Self> {
        let mut whole = decoder(&**files, path)?;
        let mut head = Vec::new();
        whole.by_ref().take(COMPARED).read_to_end(&mut head)?;
        let len = head.len() as u64 + io::copy(&mut whole, &mut io::sink())?;
        let stat = Stat { len, ..whole.get_ref().file.stat()? };
        let decoder = MultiGzDecoder::new(Sequential { offset: 0, ..whole.into_inner() });
        Ok(Self { files: files.clone(), path: path.to_owned(), stat, head, decoder, recent: Vec::new(), end: 0 })
    }
}

impl OpenFile for Archive {
    fn stat(&self) -> io::Result<Stat> {
        Ok(self.stat)
    }

    fn read(&mut self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        if let Some(bytes) = self.head.get(offset as usize..offset as usize + len) {
            return Ok(bytes.to_vec());
        }
        if offset < self.end - self.recent.len() as u64 {
            self.decoder = decoder(&*self.files, &self.path)?;
            self.recent.clear();
            self.end = 0;
        }
        let kept = self.end.saturating_sub(offset) as usize;
        self.recent.drain(..self.recent.len() - kept);
        self.end += io::copy(&mut self.decoder.by_ref().take(offset.saturating_sub(self.end)), &mut io::sink())?;
        self.end += self.decoder.by_ref().take(len.saturating_sub(kept) as u64).read_to_end(&mut self.recent)? as u64;
        Ok(self.recent[..len.min(self.recent.len())].to_vec())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}
