//! The file that is sent, and the one that is saved.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Write},
    path::{Path, PathBuf},
    process,
};

use anyhow::{Context, Result, ensure};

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
        let draft = path.with_file_name(format!(".gdr-window-{}.part", process::id()));
        let output = Self { file: File::create_new(&draft)?, path, draft: Some(draft) };
        existing.map(|permissions| output.file.set_permissions(permissions)).transpose()?;
        Ok(output)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).with_context(|| format!("cannot write {:?}", self.path))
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

fn is_special(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_file_is_replaced_only_by_a_commit_and_keeps_its_mode_and_links() {
        let folder = tempfile::tempdir().unwrap();
        let (file, link) = (folder.path().join("file"), folder.path().join("link"));
        fs::write(&file, "old").unwrap();
        fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
        symlink(&file, &link).unwrap();
        for (commit, expected) in [(false, "old"), (true, "new")] {
            let mut output = Output::create(&link).unwrap();
            output.write(b"new").unwrap();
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
    fn a_path_that_cannot_be_written_is_found_beforehand() {
        let folder = tempfile::tempdir().unwrap();
        for bad in ["", "missing/", "missing/file"] {
            assert!(Output::check(&folder.path().join(bad)).is_err(), "{bad:?}");
        }
        Output::check(&folder.path().join("new")).unwrap();
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }
}
