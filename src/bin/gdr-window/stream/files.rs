//! The file that is sent, and those that are saved.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Write},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use anyhow::{Context, Result, ensure};
use crc32fast::Hasher;
use gdr_window::{Buffer, Error, MIB};

use crate::{pattern::pieces, report::progress};

/// How much of a file is copied at a time. A piece is still in the page cache when it is checked.
const FILE_PIECE: u64 = 256 * MIB;
/// The host memory through which bytes are generated, checked, or written to a pipe.
pub const CHUNK: u64 = 8 * MIB;

/// Copies `range` of a buffer piece by piece. `copy` gets each piece, and its offset in the file.
fn copy_pieces(
    range: &Range<u64>,
    piece_len: u64,
    activity: &'static str,
    mut copy: impl FnMut(Range<u64>, u64) -> Result<()>,
) -> Result<()> {
    let len = range.end - range.start;
    let bar = progress(len)?.with_message(activity);
    for piece in pieces(len, piece_len) {
        copy(range.start + piece.start..range.start + piece.end, piece.start).map_err(|mut error| {
            // The progress is to count through the whole file.
            if let Some(Error::Partial { done, len: whole, .. }) = error.downcast_mut() {
                (*done, *whole) = (piece.start + *done, len);
            }
            error
        })?;
        bar.set_position(piece.end);
    }
    Ok(())
}

/// Adds bytes of a file to a checksum. They are read without the library, so the check covers its copies too.
fn hash_file(hasher: &mut Hasher, file: &File, offset: u64, len: u64) -> Result<()> {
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
        ensure!(metadata.is_file(), "it is not a regular file, so its size is unknown; save it to one first");
        Ok((File::open(path)?, metadata.len()))
    };
    open().with_context(|| format!("cannot read {path:?}"))
}

/// A file that takes its name only when it is whole. A device or a pipe is written in place.
pub struct Output {
    file: File,
    path: PathBuf,
    draft: Option<PathBuf>,
}

impl Output {
    /// Checks before the transfer that the path can be written, and leaves nothing behind.
    pub fn check(path: &Path) -> Result<()> {
        if is_special(path) { Ok(()) } else { Self::create(path).map(drop) }
    }

    pub fn create(path: &Path) -> Result<Self> {
        Self::open(path).with_context(|| format!("cannot write {path:?}"))
    }

    fn open(path: &Path) -> Result<Self> {
        let existing = match OpenOptions::new().write(true).open(path) {
            Ok(file) if is_special(path) => return Ok(Self { file, path: path.into(), draft: None }),
            Ok(file) => Some(file.metadata()?.permissions()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error.into()),
        };
        let names_a_file = path.file_name().is_some() && !path.as_os_str().as_encoded_bytes().ends_with(b"/");
        ensure!(names_a_file, "it does not name a file");
        // If the path is a symbolic link, its target is replaced.
        let path = if existing.is_some() { path.canonicalize()? } else { path.into() };
        static DRAFTS: AtomicU64 = AtomicU64::new(0);
        let draft = format!(".gdr-window-{}-{}.part", process::id(), DRAFTS.fetch_add(1, Relaxed));
        let draft = path.with_file_name(draft);
        let output = Self { file: File::create_new(&draft)?, path, draft: Some(draft) };
        existing.map(|permissions| output.file.set_permissions(permissions)).transpose()?;
        Ok(output)
    }

    /// Writes `range` of a buffer as the whole content, and checks that what was written has this CRC-32.
    pub fn write(&mut self, buffer: &Buffer, range: &Range<u64>, crc: u32) -> Result<()> {
        let (mut hasher, mut bytes) = (Hasher::new(), Vec::new());
        let written = if self.draft.is_some() {
            copy_pieces(range, FILE_PIECE, "saving", |piece, at| {
                buffer.copy_to_file(piece.clone(), &self.file, at)?;
                hash_file(&mut hasher, &self.file, at, piece.end - piece.start)
            })
        } else {
            copy_pieces(range, CHUNK, "saving", |piece, _| {
                bytes.resize((piece.end - piece.start) as usize, 0);
                buffer.read_at(piece.start, &mut bytes)?;
                hasher.update(&bytes);
                Ok(self.file.write_all(&bytes)?)
            })
        };
        written.with_context(|| format!("cannot write {:?}", self.path))?;
        let found = hasher.finalize();
        ensure!(
            found == crc,
            "the saved bytes have CRC-32 {found:08x}, not {crc:08x}; check the disk, or report this fault"
        );
        Ok(())
    }

    pub fn commit(mut self) -> Result<()> {
        let Some(draft) = &self.draft else { return Ok(()) };
        let saved = self.file.sync_all().and_then(|()| fs::rename(draft, &self.path));
        saved.with_context(|| format!("cannot write {:?}", self.path))?;
        self.draft = None;
        Ok(())
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if let Some(draft) = &self.draft {
            _ = fs::remove_file(draft);
        }
    }
}

/// A folder in which transfers are saved under rising numbers. No file is ever replaced.
pub struct Folder {
    path: PathBuf,
    next: AtomicU64,
}

impl Folder {
    /// Makes the folder if it is missing, and checks that it can be written.
    pub fn new(path: &Path) -> Result<Self> {
        let names = fs::create_dir_all(path).and_then(|()| fs::read_dir(path));
        let numbers = names
            .with_context(|| format!("cannot write to the folder {path:?}"))?
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.strip_suffix(".bin")?.parse::<u32>().ok());
        let folder = Self { path: path.into(), next: (u64::from(numbers.max().unwrap_or(0)) + 1).into() };
        folder.draft().map(|_| folder)
    }

    fn draft(&self) -> Result<Output> {
        Output::create(&self.path.join(".gdr-window"))
    }

    /// Saves `range` of a buffer as `Output::write` does, and returns the file's path.
    pub fn save(&self, buffer: &Buffer, range: &Range<u64>, crc: u32) -> Result<PathBuf> {
        let mut output = self.draft()?;
        output.write(buffer, range, crc)?;
        let link = |path: PathBuf| {
            output.file.sync_all()?;
            // Unlike a rename, a link fails if the name is taken.
            fs::hard_link(output.draft.as_ref().unwrap_or(&output.path), &path).map(|()| path)
        };
        loop {
            match link(self.path.join(format!("{:06}.bin", self.next.fetch_add(1, Relaxed)))) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                saved => return saved.with_context(|| format!("cannot write to the folder {:?}", self.path)),
            }
        }
    }
}

fn is_special(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

#[cfg(test)]
mod tests {
    use std::os::{
        fd::AsRawFd,
        unix::fs::{PermissionsExt, symlink},
    };

    use gdr_window::{Gpu, sim::Sim};

    use super::*;

    fn holding(bytes: &[u8]) -> Buffer {
        let gpu = Gpu::builder().sim(&Sim::new().unwrap()).open().unwrap();
        let buffer = gpu.alloc(bytes.len() as u64).unwrap();
        buffer.write_at(0, bytes).unwrap();
        buffer
    }

    #[test]
    fn a_pipe_gets_its_bytes_in_order() {
        let (reader, writer) = io::pipe().unwrap();
        let mut output = Output::create(Path::new(&format!("/proc/self/fd/{}", writer.as_raw_fd()))).unwrap();
        output.write(&holding(b"a new one"), &(2..9), crc32fast::hash(b"new one")).unwrap();
        output.commit().unwrap();
        drop(writer);
        assert_eq!(io::read_to_string(reader).unwrap(), "new one");
    }

    #[test]
    fn saved_bytes_that_differ_from_the_checked_ones_are_an_error() {
        let folder = tempfile::tempdir().unwrap();
        for path in [folder.path().join("file"), "/dev/null".into()] {
            let written =
                Output::create(&path).unwrap().write(&holding(b"new"), &(0..3), crc32fast::hash(b"old"));
            assert!(written.unwrap_err().to_string().contains("the saved bytes have CRC-32"));
        }
    }

    #[test]
    fn an_input_that_changes_its_length_is_refused() {
        let (file, buffer) = (tempfile::tempfile().unwrap(), holding(&[0; 10]));
        file.write_all_at(b"12345", 0).unwrap();
        assert_eq!(load(&buffer, &(1..6), &file).unwrap(), crc32fast::hash(b"12345"));
        let refusal = |range| format!("{:#}", load(&buffer, &range, &file).unwrap_err());
        assert!(refusal(1..5).contains("more than the 4 bytes"));
        assert!(refusal(1..9).contains("only the first 5 of 8 bytes"));
        let in_pieces = copy_pieces(&(1..9), 2, "", |piece, at| Ok(buffer.copy_from_file(piece, &file, at)?));
        assert!(in_pieces.unwrap_err().to_string().contains("only the first 5 of 8 bytes"));
    }

    #[test]
    fn a_file_is_replaced_only_by_a_commit_and_keeps_its_mode_and_links() {
        let folder = tempfile::tempdir().unwrap();
        let (file, link) = (folder.path().join("file"), folder.path().join("link"));
        fs::write(&file, "old").unwrap();
        fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
        symlink(&file, &link).unwrap();
        for (commit, expected) in [(false, "old"), (true, "new")] {
            let mut output = Output::create(&link).unwrap();
            output.write(&holding(b"a new one"), &(2..5), crc32fast::hash(b"new")).unwrap();
            if commit {
                output.commit().unwrap()
            } else {
                drop(output)
            }
            assert_eq!(fs::read_to_string(&file).unwrap(), expected);
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
        }
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
        assert!(link.is_symlink());
    }

    #[test]
    fn a_folder_numbers_its_files_and_replaces_none() {
        let scratch = tempfile::tempdir().unwrap();
        let path = |name| scratch.path().join(name);
        fs::write(path("000007.bin"), "earlier").unwrap();
        let folder = Folder::new(scratch.path()).unwrap();
        fs::write(path("000008.bin"), "another's").unwrap();
        let saved = folder.save(&holding(b"new"), &(0..3), crc32fast::hash(b"new")).unwrap();
        assert_eq!((fs::read(&saved).unwrap(), saved), (b"new".into(), path("000009.bin")));
        assert_eq!(fs::read_to_string(path("000008.bin")).unwrap(), "another's");
        assert_eq!(fs::read_dir(&scratch).unwrap().count(), 3);
        assert!(Folder::new(&path("000007.bin")).is_err());
    }

    #[test]
    fn a_path_that_cannot_be_written_is_found_beforehand() {
        let folder = tempfile::tempdir().unwrap();
        for bad in ["", "missing/", "missing/file"] {
            assert!(Output::check(&folder.path().join(bad)).is_err(), "{bad:?}");
        }
        Output::check(&folder.path().join("new")).unwrap();
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }
}
