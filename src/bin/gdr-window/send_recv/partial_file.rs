//! A file that is being written, and takes its name only when it is whole.

use std::{
    fs::{self, File, Permissions},
    io, mem,
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
    ptr,
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
};

use anyhow::{Context, Result};
use rustix::{
    fs::{XattrFlags, fgetxattr, fremovexattr, fsetxattr, syncfs},
    io::Errno,
};
use signal_hook::{iterator::Signals, low_level::emulate_default_handler};
use tempfile::NamedTempFile;

/// The paths of the partial files. They are made and removed under this lock, so a signal misses
/// none.
fn partial_paths() -> MutexGuard<'static, Vec<PathBuf>> {
    static PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    PATHS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether the process was started with a signal ignored, as `nohup` does.
#[allow(unsafe_code)]
fn is_ignored(signal: i32) -> bool {
    // SAFETY: the struct is plain integers, and the call only stores the present action in it.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Makes these signals remove every partial file before they end the process.
pub fn remove_partial_files_on(signals: &[i32]) -> Result<()> {
    let mut signals = Signals::new(signals.iter().filter(|&&signal| !is_ignored(signal)))?;
    thread::Builder::new().spawn(move || {
        for signal in signals.forever() {
            let paths = partial_paths();
            for path in paths.iter() {
                _ = fs::remove_file(path);
            }
            _ = emulate_default_handler(signal);
        }
    })?;
    Ok(())
}

/// Gives `new` the owner and the permissions of `old`. Setuid and setgid were meant for the old
/// content, so they are dropped.
fn copy_access(old: &File, new: &File) -> Result<()> {
    const ACL: &str = "system.posix_acl_access";
    let metadata = old.metadata()?;
    fchown(new, Some(metadata.uid()), Some(metadata.gid())).context(
        "a new file could not keep its owner and group; remove it first, or choose another name",
    )?;
    let mut acl = vec![0; 64 << 10];
    match fgetxattr(old, ACL, &mut acl[..]) {
        Ok(len) => fsetxattr(new, ACL, &acl[..len], XattrFlags::empty())?,
        // The new file may have inherited a list from its folder.
        Err(Errno::NODATA | Errno::NOTSUP) => _ = fremovexattr(new, ACL),
        Err(errno) => return Err(errno.into()),
    }
    Ok(new.set_permissions(Permissions::from_mode(metadata.mode() & 0o777))?)
}

/// A hidden file, which is removed unless it is given a name.
pub struct PartialFile {
    temporary: NamedTempFile,
    folder: PathBuf,
}

impl PartialFile {
    /// Starts a file in `folder`. If it is to replace one, it gets that one's owner and
    /// permissions.
    pub fn new(folder: &Path, replaced: Option<&File>) -> Result<Self> {
        let mode = if replaced.is_some() { 0o600 } else { 0o666 };
        let mut builder = tempfile::Builder::new();
        builder
            .prefix(".gdr-window-")
            .suffix(".part")
            .permissions(Permissions::from_mode(mode));
        let mut paths = partial_paths();
        let temporary = builder.tempfile_in(folder)?;
        paths.push(temporary.path().into());
        drop(paths);
        let partial = Self {
            temporary,
            folder: folder.into(),
        };
        if let Some(old) = replaced {
            copy_access(old, partial.file())?;
        }
        Ok(partial)
    }

    pub fn file(&self) -> &File {
        self.temporary.as_file()
    }

    /// Names the file by `name`, which gets its present path. Both the bytes and the name then
    /// survive a power cut.
    pub fn commit<T>(self, name: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        self.file().sync_all()?;
        let named = name(self.temporary.path())?;
        match File::open(&self.folder) {
            Ok(folder) => folder.sync_all()?,
            // A folder may allow writing and not reading.
            Err(_) => syncfs(self.file())?,
        }
        Ok(named)
    }
}

impl Drop for PartialFile {
    fn drop(&mut self) {
        let mut paths = partial_paths();
        _ = fs::remove_file(self.temporary.path());
        self.temporary.disable_cleanup(true);
        paths.retain(|path| path != self.temporary.path());
    }
}
