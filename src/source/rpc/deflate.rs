//! One zlib stream in each direction, flushed at every write.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress, Status};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, BufReader, ReadBuf};

pub struct Deflated<S> {
    inner: BufReader<S>,
    inflater: Decompress,
    ended: bool,
    /// A server has none: its replies are tiny, and a compressor for each connection would be most of its memory.
    deflater: Option<Compress>,
    pending: Vec<u8>,
}

impl<S: AsyncRead> Deflated<S> {
    pub fn new(inner: S, level: Option<u32>) -> Self {
        let deflater = level.map(|level| Compress::new(Compression::new(level), true));
        let pending = if deflater.is_some() { Vec::new() } else { vec![0x78, 0x9c] };
        Self {
            inner: BufReader::with_capacity(16 << 10, inner),
            inflater: Decompress::new(true),
            ended: false,
            deflater,
            pending,
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Deflated<S> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, out: &mut ReadBuf) -> Poll<io::Result<()>> {
        let (this, filled) = (self.get_mut(), out.filled().len());
        while !this.ended && out.remaining() > 0 {
            // The inflater may hold output although no input is left, so it is asked before the socket.
            let (read, written) = (this.inflater.total_in(), this.inflater.total_out());
            let status =
                this.inflater.decompress(this.inner.buffer(), out.initialize_unfilled(), FlushDecompress::None);
            let status = status.map_err(|_| {
                io::Error::other("its bytes are not deflate. Set compression-type alike on sender and source")
            })?;
            Pin::new(&mut this.inner).consume((this.inflater.total_in() - read) as usize);
            out.advance((this.inflater.total_out() - written) as usize);
            this.ended = status == Status::StreamEnd;
            if out.filled().len() > filled
                || this.ended
                || ready!(Pin::new(&mut this.inner).poll_fill_buf(context))?.is_empty()
            {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Deflated<S> {
    fn poll_drain(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        while !self.pending.is_empty() {
            match ready!(Pin::new(&mut self.inner).poll_write(context, &self.pending))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => drop(self.pending.drain(..written)),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Deflated<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        if this.pending.len() > 2 {
            ready!(this.poll_drain(context))?;
        }
        let bytes = &bytes[..bytes.len().min(u16::MAX.into())];
        match &mut this.deflater {
            Some(deflater) => {
                this.pending.reserve(bytes.len() * 2 + 64);
                deflater.compress_vec(bytes, &mut this.pending, FlushCompress::Sync)?;
            }
            None => {
                // A stored block.
                let len = bytes.len() as u16;
                this.pending.extend([&[0][..], &len.to_le_bytes(), &(!len).to_le_bytes(), bytes].concat());
            }
        }
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        ready!(this.poll_drain(context))?;
        Pin::new(&mut this.inner).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(context))?;
        Pin::new(&mut self.inner).poll_shutdown(context)
    }
}
