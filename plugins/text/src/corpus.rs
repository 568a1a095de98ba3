//! Reads the files a piece at a time, and keeps what it makes of them in the cache.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use sconce_data::cache::{Seen, cached};
use sconce_plugin::{Error, Result, Tensor, Tensors};

use crate::options::Options;
use crate::tokenizer::Tokenizer;

/// A tokenizer takes a hundred times the memory of the text that it is given.
const PIECE: usize = 1 << 16;

/// Every character of the files, in order.
pub fn alphabet(options: &Options) -> Result<String> {
    let make = |seen: &Seen| {
        let mut found = vec![false; char::MAX as usize + 1];
        for file in files(options, seen)? {
            for_each_piece(&file, options, |piece, _| {
                piece.chars().for_each(|character| found[character as usize] = true);
                Ok(())
            })?;
        }
        Ok((('\0'..=char::MAX).filter(|character| found[*character as usize]).collect(), Tensors::new()))
    };
    Ok(cached(&format!("alphabet {:?}", options.paths()), &format!("{:?}", options.encoding), make)?.0)
}

/// The checksum of all the tokens, and the tokens, mapped, in 16 bits each if they fit.
pub fn tokens(options: &Options, tokenizer: &Tokenizer) -> Result<(String, Tensor)> {
    let make = |seen: &Seen| {
        let (mut narrow, mut wide, mut checksum) = (Vec::new(), Vec::new(), crc32fast::Hasher::new());
        let mut push = |tokens: &[u32]| {
            checksum.update(&tokens.iter().flat_map(|token| token.to_le_bytes()).collect::<Vec<_>>());
            if tokenizer.vocabulary() <= 1 << 16 {
                narrow.extend(tokens.iter().map(|&token| token as u16))
            } else {
                wide.extend_from_slice(tokens)
            }
        };
        for (index, file) in files(options, seen)?.iter().enumerate() {
            push(tokenizer.end().filter(|_| index > 0).as_slice());
            for_each_piece(file, options, |piece, line| {
                tokenizer.encode(piece, &file.display(), line).map(|tokens| push(&tokens))
            })?;
        }
        let len = narrow.len() + wide.len();
        let tokens =
            if wide.is_empty() { Tensor::from_vec(narrow, &[len]) } else { Tensor::from_vec(wide, &[len]) };
        Ok((format!("{:08x}", checksum.finalize()), Tensors::new().with("tokens", tokens?)))
    };
    let slot = format!("tokens {:?} {}", options.paths(), &*options.tokenizer);
    let (checksum, tensors) =
        cached(&slot, &format!("{} {:?}", tokenizer.checksum(), options.encoding), make)?;
    Ok((checksum, tensors.get("tokens")?.clone()))
}

fn files(options: &Options, seen: &Seen) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in options.paths().iter().map(|path| seen.note(&**path)) {
        if !path.is_dir() {
            files.push(path);
            continue;
        }
        let entries = fs::read_dir(&path).map_err(|cause| Error::reading(&path, cause))?.flatten();
        let shown = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        let within: BTreeSet<_> = shown.map(|entry| entry.path()).collect();
        if let Some(folder) = within.iter().find(|path| path.is_dir()) {
            return Err(Error::option(
                "path",
                format!("{} is a folder within the folder of texts", folder.display()),
            )
            .with_help("list the files, or the folders that hold only files"));
        }
        files.extend(within.into_iter().map(|path| seen.note(path)));
    }
    if files.is_empty() { Err(Error::option("path", "`path` names no text file")) } else { Ok(files) }
}

/// Hands over pieces that end where no token spans, each with the number of its first line.
pub fn for_each_piece(
    file: &Path,
    options: &Options,
    mut take: impl FnMut(&str, usize) -> Result<()>,
) -> Result<()> {
    let (mut stream, mut bytes, mut line) =
        (sconce_data::open_text(file, options.encoding.as_deref())?, Vec::new(), 1);
    let lines = |bytes: &[u8]| bytes.iter().filter(|byte| **byte == b'\n').count();
    loop {
        let read = stream
            .by_ref()
            .take(PIECE as u64)
            .read_to_end(&mut bytes)
            .map_err(|cause| Error::reading(file, cause))?;
        let end = if read < PIECE { bytes.len() } else { seam(&bytes) };
        if let Some(at) = bytes[..end].iter().position(|byte| *byte == 0) {
            return Err(Error::reading(
                file,
                format!("line {} has a zero byte, so this is not text", line + lines(&bytes[..at])),
            ));
        }
        let piece = str::from_utf8(&bytes[..end]).map_err(|fault| {
            Error::reading(file, format!("line {} is not UTF-8", line + lines(&bytes[..fault.valid_up_to()])))
                .with_help("name its encoding in `data.encoding`, such as `windows-1252`")
        })?;
        take(piece, line)?;
        line += lines(piece.as_bytes());
        bytes.drain(..end);
        if read < PIECE {
            return Ok(());
        }
    }
}

/// Before the last lone space between two words, where every common tokenizer cuts. In text without one, before
/// the last line end, or else the last character.
fn seam(bytes: &[u8]) -> usize {
    let before = |gap: u8| {
        bytes
            .windows(3)
            .rposition(|at| at[1] == gap && !at[0].is_ascii_whitespace() && !at[2].is_ascii_whitespace())
    };
    let of_character =
        || bytes.iter().rposition(|byte| byte & 0xc0 != 0x80).filter(|at| *at > 0).unwrap_or(bytes.len());
    before(b' ').or_else(|| before(b'\n')).map_or_else(of_character, |at| at + 1)
}
