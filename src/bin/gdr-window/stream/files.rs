//! The file that is sent, and copying a file in pieces.

use std::{
    fs::{self, File},
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use crc32fast::Hasher;
use gdr_window::{Buffer, Error, MIB};

use crate::{pattern::pieces, report::progress};

/// How much of a file is copied at a time. A piece is still in the page cache when it is checked.
pub const FILE_PIECE: u64 = 256 * MIB;
/// The host memory through which bytes are generated, checked, or written to a pipe.
pub const CHUNK: u64 = 8 * MIB;

/// Copies `range` of a buffer piece by piece. `copy` gets each piece, and its offset in the file.
pub fn copy_pieces(
    range: &Range<u64>,
    piece_len: u64,
    activity: &'static str,
    mut copy: impl FnMut(Range<u64>, u64) -> Result<()>,
) -> Result<()> {
    let len = range.end - range.start;
    let bar = progress(len)?.with_message(activity);
    for piece in pieces(len, piece_len) {
        copy(
            range.start + piece.start..range.start + piece.end,
            piece.start,
        )
        .map_err(|mut error| {
            // The progress is to count through the whole file.
            if let Some(Error::Partial {
                done, len: whole, ..
            }) = error.downcast_mut()
            {
                (*done, *whole) = (piece.start + *done, len);
            }
            error
        })?;
        bar.set_position(piece.end);
    }
    Ok(())
}

/// Adds bytes of a file to a checksum. They are read without the library, so the check covers its copies too.
pub fn hash_file(hasher: &mut Hasher, file: &File, offset: u64, len: u64) -> Result<()> {
    let mut chunk = vec![0; CHUNK.min(len) as usize];
    pieces(len, CHUNK).try_for_each(|piece| {
        let chunk = &mut chunk[..(piece.end - piece.start) as usize];
        file.read_exact_at(chunk, offset + piece.start)?;
        hasher.update(chunk);
        Ok(())
    })
}

/// Reads all of a file into `range` of a buffer, which is as long as the file was when it was opened. Returns
/// the file's CRC-32.
pub fn load(buffer: &Buffer, range: &Range<u64>, file: &File) -> Result<u32> {
    let mut hasher = Hasher::new();
    let loaded = copy_pieces(range, FILE_PIECE, "loading", |piece, at| {
        buffer.copy_from_file(piece.clone(), file, at)?;
        hash_file(&mut hasher, file, at, piece.end - piece.start)
    });
    loaded.context("cannot read the whole input")?;
    check_end(file, range.end - range.start).map(|()| hasher.finalize())
}

/// Checks that a file has not grown past `len` bytes.
pub fn check_end(file: &File, len: u64) -> Result<()> {
    ensure!(
        file.read_at(&mut [0], len)? == 0,
        "the input has more than the {len} bytes that it had; send a copy of it"
    );
    Ok(())
}

/// Opens a regular file, and returns it with its length.
pub fn open_input(path: &Path) -> Result<(File, u64)> {
    let open = || {
        // Opening a pipe would wait for its writer.
        let metadata = fs::metadata(path)?;
        ensure!(
            metadata.is_file(),
            "it is not a regular file, so its size is unknown; save it to one first"
        );
        Ok((File::open(path)?, metadata.len()))
    };
    open().with_context(|| format!("cannot read {path:?}"))
}

#[cfg(test)]
pub mod tests {
    use gdr_window::{Gpu, sim::Sim};

    use super::*;

    pub fn holding(bytes: &[u8]) -> Buffer {
        let gpu = Gpu::builder().sim(&Sim::new().unwrap()).open().unwrap();
        let buffer = gpu.alloc(bytes.len() as u64).unwrap();
        buffer.write_at(0, bytes).unwrap();
        buffer
    }

    #[test]
    fn an_input_that_changes_its_length_is_refused() {
        let (file, buffer) = (tempfile::tempfile().unwrap(), holding(&[0; 10]));
        file.write_all_at(b"12345", 0).unwrap();
        assert_eq!(
            load(&buffer, &(1..6), &file).unwrap(),
            crc32fast::hash(b"12345")
        );
        let refusal = |range| format!("{:#}", load(&buffer, &range, &file).unwrap_err());
        assert!(refusal(1..5).contains("more than the 4 bytes"));
        assert!(refusal(1..9).contains("only the first 5 of 8 bytes"));
        let in_pieces = copy_pieces(&(1..9), 2, "", |piece, at| {
            Ok(buffer.copy_from_file(piece, &file, at)?)
        });
        assert!(
            in_pieces
                .unwrap_err()
                .to_string()
                .contains("only the first 5 of 8 bytes")
        );
    }
}
