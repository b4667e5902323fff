//! The secret that both ends of a connection must hold, and where it comes from.

use std::{
    env,
    fs::{DirBuilder, File},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    str::FromStr,
};

use ring::{
    digest::{SHA256, digest},
    rand::{SystemRandom, generate},
};
use tempfile::NamedTempFile;

use super::error::{Error, Result, system};

const VARIABLE: &str = "GDR_WINDOW_KEY";
/// A key file is this, its format version, a space, and the key in hexadecimal.
const FILE_PREFIX: &str = "gdr-window-key-v";
const FILE_VERSION: &str = "1";
const MIN_LEN: usize = 32;
const MAX_LEN: usize = 4096;

/// Returns bytes from the system's generator of secrets.
pub(super) fn random() -> Result<[u8; 32]> {
    let bytes = generate(&SystemRandom::new()).map_err(|_| io::Error::last_os_error());
    Ok(bytes.map_err(system("getrandom"))?.expose())
}

#[derive(Clone, Debug)]
enum Origin {
    Program,
    Variable,
    File(PathBuf),
    Ticket,
}

/// The secret that both ends of a connection prove to each other. Its `Debug` does not show it.
///
/// Unless you give [`Options::key`](super::Options::key), it is the value of `GDR_WINDOW_KEY`, or
/// else the content of `~/.config/gdr-window/key`, which is created on first use.
///
/// As text, a key is the content of a key file, or at least 64 hexadecimal digits, or any other 32
/// bytes or more. It must be random, as from `openssl rand -hex 32`: whoever sees a handshake can
/// test guesses against it.
#[derive(Clone, derive_more::Debug)]
#[debug("Key({origin:?})")]
pub struct Key {
    secret: [u8; 32],
    origin: Origin,
}

impl Key {
    /// A key of from 32 to 4,096 random bytes.
    ///
    /// # Errors
    ///
    /// There are too few or too many.
    pub fn new(bytes: &[u8]) -> Result<Self> {
        Self::of_bytes(bytes, Origin::Program).map_err(|reason| Error::invalid("key", reason))
    }

    /// Reads a key from a file, which holds it as text.
    ///
    /// # Errors
    ///
    /// The file cannot be read, holds too short a key, or is from a newer release.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::read(path, File::open(path).map_err(unusable(path))?)
    }

    /// The key that a ticket's secret stands for.
    pub(super) fn of_ticket(secret: &[u8; 32]) -> Result<Self> {
        Self::of_bytes(secret, Origin::Ticket).map_err(|reason| Error::invalid("ticket", reason))
    }

    /// The errors of this and of `of_text` never quote the key.
    fn of_bytes(bytes: &[u8], origin: Origin) -> Result<Self, String> {
        if !(MIN_LEN..=MAX_LEN).contains(&bytes.len()) {
            return Err(format!(
                "it has {} bytes, but a key needs from {MIN_LEN} to {MAX_LEN}, or twice as many hexadecimal digits; `openssl rand -hex 32` makes one",
                bytes.len()
            ));
        }
        let mut secret = [0; 32];
        secret.copy_from_slice(digest(&SHA256, bytes).as_ref());
        Ok(Self { secret, origin })
    }

    fn of_text(text: &str, origin: Origin) -> Result<Self, String> {
        let text = text.trim();
        let lower_case = text.to_ascii_lowercase();
        let Some(rest) = lower_case.strip_prefix(FILE_PREFIX) else {
            return Self::of_bytes(&hex::decode(text).unwrap_or_else(|_| text.into()), origin);
        };
        let (version, digits) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        if let Ok(newer @ 2..) = version.parse::<u16>() {
            return Err(format!(
                "it has format version {newer}, and this release knows only {FILE_VERSION}; upgrade gdr-window"
            ));
        }
        match hex::decode(digits.trim()) {
            Ok(bytes) if version == FILE_VERSION && bytes.len() == MIN_LEN => {
                Self::of_bytes(&bytes, origin)
            }
            _ => Err("it is damaged or cut short; copy it again from a peer".into()),
        }
    }

    fn read(path: &Path, file: File) -> Result<Self> {
        let text = io::read_to_string(file.take(4 * MAX_LEN as u64)).map_err(unusable(path))?;
        Self::of_text(&text, Origin::File(path.into())).map_err(|reason| Error::KeyFile {
            path: path.into(),
            reason,
        })
    }

    /// Returns the key of the variable, or else of the user's file.
    pub(super) fn of_user() -> Result<Self> {
        let value = env::var_os(VARIABLE).unwrap_or_default();
        let Some(text) = value.to_str() else {
            return Err(Error::invalid(VARIABLE, "it is not text"));
        };
        if !text.trim().is_empty() {
            return Self::of_text(text, Origin::Variable)
                .map_err(|reason| Error::invalid(VARIABLE, reason));
        }
        let path = xdg::BaseDirectories::with_prefix("gdr-window").get_config_file("key");
        let homeless = || {
            Error::invalid(
                VARIABLE,
                "it must be set, since this user has no home folder",
            )
        };
        Self::of_own_file(&path.ok_or_else(homeless)?)
    }

    /// Reads a file that must be private, after creating it if need be.
    fn of_own_file(path: &Path) -> Result<Self> {
        if !path.try_exists().map_err(unusable(path))? {
            let content = format!("{FILE_PREFIX}{FILE_VERSION} {}\n", hex::encode(random()?));
            create(path, &content).map_err(unusable(path))?;
        }
        let file = File::open(path).map_err(unusable(path))?;
        if file.metadata().map_err(unusable(path))?.mode() & 0o077 != 0 {
            return Err(Error::KeyFile {
                path: path.into(),
                reason: "other users can read or change it; run `chmod 600` on it".into(),
            });
        }
        Self::read(path, file)
    }

    pub(super) fn secret(&self) -> &[u8; 32] {
        &self.secret
    }

    /// Returns the error for a peer that does not hold this key.
    pub(super) fn mismatch(&self) -> Error {
        let (origin, remedy) = match &self.origin {
            Origin::Program => (
                "the program's options".into(),
                "give the peer the same one".into(),
            ),
            Origin::Variable => (
                VARIABLE.into(),
                "give that variable the same value at the peer".into(),
            ),
            Origin::Ticket => (
                "a ticket".into(),
                "get a new one, since a ticket is good only for the endpoint that made it".into(),
            ),
            Origin::File(path) => (
                format!("{path:?}"),
                format!(
                    "copy that file over the peer's, as with `scp -p {path:?} PEER:.config/gdr-window/key`, or give both ends the same {VARIABLE}"
                ),
            ),
        };
        Error::WrongKey { origin, remedy }
    }
}

impl FromStr for Key {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::of_text(text, Origin::Program).map_err(|reason| Error::invalid("key", reason))
    }
}

fn unusable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::KeyFile {
        path: path.into(),
        reason: format!("{cause}; mend that, or set {VARIABLE}"),
    }
}

/// Creates a file with mode 0600, whole or not at all. If another process is first, its file stays.
fn create(path: &Path, content: &str) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidFilename)?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(content.as_bytes())?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt, thread};

    use super::*;

    const DIGITS: &str = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f";

    /// Users keep such files, so this content must give this secret in every later release.
    #[test]
    fn a_file_of_version_1_opens_and_every_spelling_gives_its_secret() {
        let file = format!("gdr-window-key-v1 {DIGITS}\n");
        for text in [
            &file,
            &file.to_uppercase(),
            &file.replace('\n', "\r\n"),
            &format!(" {DIGITS} "),
        ] {
            assert_eq!(
                hex::encode(text.parse::<Key>().unwrap().secret),
                "630dcd2966c4336691125448bbb25b4ff412a49c732db2c8abc1b8581bd710dd"
            );
        }
    }

    #[test]
    fn a_short_damaged_or_newer_key_is_refused_and_never_quoted() {
        for (text, words) in [
            ("hunter2".into(), "it has 7 bytes"),
            (DIGITS[..32].into(), "it has 16 bytes"),
            (format!("gdr-window-key-v1 {}", &DIGITS[..62]), "cut short"),
            (format!("gdr-window-key-v1{DIGITS}"), "damaged"),
            (
                format!("gdr-window-key-v2 {DIGITS}"),
                "version 2, and this release knows only 1; upgrade",
            ),
        ] {
            let error = text.parse::<Key>().unwrap_err().to_string();
            assert!(
                error.contains(words) && !error.contains("0102") && !error.contains("hunter"),
                "{error}"
            );
        }
        assert_eq!(format!("{:?}", Key::new(&[1; 32]).unwrap()), "Key(Program)");
    }

    #[test]
    fn first_users_that_race_get_one_private_file() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("config/key");
        let secrets = thread::scope(|scope| {
            let threads = [(); 8].map(|()| scope.spawn(|| Key::of_own_file(&path).unwrap().secret));
            threads.map(|thread| thread.join().unwrap())
        });
        assert_eq!(secrets, [Key::from_file(&path).unwrap().secret; 8]);
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(home.path().join("config")).unwrap().count(), 1);
        assert_ne!(
            Key::of_own_file(&home.path().join("other")).unwrap().secret,
            secrets[0]
        );

        fs::set_permissions(&path, PermissionsExt::from_mode(0o644)).unwrap();
        assert!(
            Key::of_own_file(&path)
                .unwrap_err()
                .to_string()
                .contains("chmod 600")
        );
    }
}
