//! Reads a gzip file as the log that it was made of. A log may be rotated and compressed while Millpond is stopped.

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use flate2::read::MultiGzDecoder;
use parking_lot::Mutex;

use super::files::{Files, OpenFile, Stat};
use super::identity::COMPARED;

pub struct Archive {
    /// Its length is that of the log.
    pub stat: Stat,
    head: Vec<u8>,
    decoder: Decoder,
    /// The bytes that the decoder has given last, as reads overlap.
    recent: Vec<u8>,
    /// The offset behind those bytes.
    end: u64,
}

type Decoder = MultiGzDecoder<Sequential>;

struct Sequential {
    /// Each new decoder gets the same open file, as a rotation may have renamed it.
    file: Arc<Mutex<Box<dyn OpenFile>>>,
    offset: u64,
}

impl Read for Sequential {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let bytes = self.file.lock().read(self.offset, out.len())?;
        out[..bytes.len()].copy_from_slice(&bytes);
        self.offset += bytes.len() as u64;
        Ok(bytes.len())
    }
}

fn decoder_from_start(file: &Arc<Mutex<Box<dyn OpenFile>>>) -> Decoder {
    MultiGzDecoder::new(Sequential { file: file.clone(), offset: 0 })
}

impl Archive {
    /// Reads the whole file once, and so fails for one that is damaged or still being written.
    pub fn open(files: &Arc<dyn Files>, path: &Path) -> io::Result<Self> {
        let file = Arc::new(Mutex::new(files.open(path)?));
        let mut whole = decoder_from_start(&file);
        let mut head = Vec::new();
        whole.by_ref().take(COMPARED).read_to_end(&mut head)?;
        let len = head.len() as u64 + io::copy(&mut whole, &mut io::sink())?;
        let stat = Stat { len, ..file.lock().stat()? };
        Ok(Self { stat, head, decoder: decoder_from_start(&file), recent: Vec::new(), end: 0 })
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
            self.decoder = decoder_from_start(&self.decoder.get_ref().file);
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

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::super::files::RealFiles;
    use super::*;

    #[test]
    fn an_archive_can_be_read_backwards_after_it_is_renamed() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("app.log.1.gz");
        let log = Vec::from_iter((0..10_000).map(|number| (number % 251) as u8));
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(&log).unwrap();
        std::fs::write(&path, encoder.finish().unwrap()).unwrap();
        let files: Arc<dyn Files> = Arc::new(RealFiles);
        let mut archive = Archive::open(&files, &path).unwrap();

        std::fs::rename(&path, directory.path().join("app.log.2.gz")).unwrap();
        assert_eq!(archive.read(8000, 100).unwrap(), log[8000..8100]);
        assert_eq!(archive.read(2000, 100).unwrap(), log[2000..2100]);
    }
}
