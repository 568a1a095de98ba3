//! From a file's bytes to text with `\n` line ends: gzip, byte-order marks and encodings.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use sconce_plugin::{Error, Result};

use crate::limits;

/// Opens `path`, and adds to `notes` what was found.
pub fn open(path: &Path, encoding: Option<&str>, notes: &mut Vec<String>) -> Result<Box<dyn Read>> {
    let failed = |cause: io::Error| Error::reading(path, cause);
    let file = File::open(path).map_err(failed)?;
    let size = file.metadata().map_err(failed)?.len();
    let (mut head, mut stream) = peek(Box::new(file), 4).map_err(failed)?;
    if head.starts_with(&[0x1f, 0x8b]) {
        let limit = size.saturating_mul(limits::GZIP_RATIO).clamp(limits::ROW_BYTES, limits::BYTES);
        let unpacked = flate2::bufread::MultiGzDecoder::new(BufReader::new(stream));
        (head, stream) = peek(Box::new(Bounded { inner: unpacked, limit, seen: 0 }), 4).map_err(failed)?;
    }

    let unknown = |label| Error::option("encoding", format!("`{label}` is not the name of an encoding"));
    let encoding = match (Encoding::for_bom(&head), encoding, head.as_slice()) {
        (Some((encoding, _)), ..) => Some(encoding),
        (_, Some(label), _) => Some(Encoding::for_label(label.as_bytes()).ok_or_else(|| unknown(label))?),
        (_, _, [1..=127, 0, 1..=255, 0]) => Some(UTF_16LE),
        (_, _, [0, 1..=127, 0, 1..=255]) => Some(UTF_16BE),
        _ => None,
    };
    if let Some(encoding) = encoding {
        notes.push(format!("encoded as {}", encoding.name()));
        let mut decoder = DecodeReaderBytesBuilder::new();
        stream = Box::new(decoder.encoding(Some(encoding)).bom_override(true).strip_bom(true).build(stream));
    }
    Ok(Box::new(LineFeeds { inner: stream, after_return: false }))
}

/// The first `len` bytes, and a stream that still has them.
pub fn peek(mut stream: Box<dyn Read>, len: u64) -> io::Result<(Vec<u8>, Box<dyn Read>)> {
    let mut head = Vec::new();
    stream.by_ref().take(len).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(stream))))
}

struct Bounded<R> {
    inner: R,
    limit: u64,
    seen: u64,
}

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.inner.read(buffer)?;
        self.seen += len as u64;
        if self.seen > self.limit {
            return Err(io::Error::other(format!(
                "it unpacks to over {} bytes, the limit for its size",
                self.limit
            )));
        }
        Ok(len)
    }
}

/// Turns `\r\n` and a lone `\r` into `\n`, so that lines are counted as an editor counts them.
struct LineFeeds<R> {
    inner: R,
    after_return: bool,
}

impl<R: Read> Read for LineFeeds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.inner.read(buffer)?;
            if len == 0 || !(self.after_return || memchr::memchr(b'\r', &buffer[..len]).is_some()) {
                return Ok(len);
            }
            let mut kept = 0;
            for index in 0..len {
                let byte = buffer[index];
                buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept += usize::from(!(self.after_return && byte == b'\n'));
                self.after_return = byte == b'\r';
            }
            if kept > 0 {
                return Ok(kept);
            }
        }
    }
}
