//! Why a call failed, as gdrcopy's return code and as text for the log.

use std::{
    env,
    ffi::c_int,
    fmt::Display,
    io::{self, Write},
};

use gdr_window::{Error, ErrorKind, Limit, guest::Uncancellable};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

pub struct Failure {
    pub errno: c_int,
    text: String,
    /// Whether the administrator must see it even with logging off.
    is_always_logged: bool,
}

impl Failure {
    pub fn new(errno: c_int, text: impl Display) -> Self {
        Self {
            errno,
            text: text.to_string(),
            is_always_logged: false,
        }
    }

    pub fn invalid(text: impl Display) -> Self {
        Self::new(libc::EINVAL, text)
    }

    /// A client may fall back in silence, so this is always logged.
    pub fn bad_setting(text: impl Display) -> Self {
        Self::invalid(text).always_logged()
    }

    pub fn always_logged(self) -> Self {
        Self {
            is_always_logged: true,
            ..self
        }
    }

    /// Prints the failure of `call`, if the user has asked for that.
    #[cold]
    pub fn log(&self, call: &str) {
        let is_logging = env::var_os("GDRCOPY_ENABLE_LOGGING")
            .is_some_and(|value| !value.is_empty() && value != "0");
        if is_logging || self.is_always_logged {
            let _uncancellable = Uncancellable::begin();
            let code = io::Error::from_raw_os_error(self.errno);
            // One write keeps the lines of several threads apart.
            let line = format!("gdr-window: {call} fails with {code}: {}\n", self.text);
            _ = io::stderr().write_all(line.as_bytes());
        }
    }
}

/// Whether the system has refused a descriptor. That differs from leases holding all the slots that
/// the limit on open files allows, in which case a mapping can still slide.
fn is_out_of_descriptors(error: &Error) -> bool {
    matches!(
        error.reason(),
        Error::BarFull {
            limit: Limit::OpenFiles,
            ..
        }
    )
}

fn errno_of(error: &Error) -> c_int {
    if is_out_of_descriptors(error) {
        return libc::EMFILE;
    }
    match error.kind() {
        ErrorKind::NoRoom | ErrorKind::TooLong | ErrorKind::OutOfMemory => libc::ENOMEM,
        ErrorKind::InvalidInput
        | ErrorKind::OutOfBounds
        | ErrorKind::NoWindow
        | ErrorKind::Freed => libc::EINVAL,
        ErrorKind::Forked => libc::EACCES,
        ErrorKind::NoGpu => libc::ENODEV,
        _ => libc::EIO,
    }
}

/// Whether an error means that the budget or BAR1 has no room.
pub fn is_lack_of_room(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::NoRoom | ErrorKind::TooLong) && !is_out_of_descriptors(error)
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        const REMEDY: &str = "unpin other memory, raise GDR_WINDOW_BUDGET, or set GDR_WINDOW_SLIDE=1 to map past the budget";
        // The library's own remedies for these name its Rust API.
        let text = match &error {
            Error::LeaseTooLong { len, max, .. } => {
                format!("{len} bytes do not fit the BAR1 budget, which allows {max}; {REMEDY}")
            }
            Error::Leased {
                requested,
                limit: Limit::Budget,
                stats,
                ..
            } => format!("there is no room for {requested} more bytes; {REMEDY} [{stats}]"),
            Error::Leased {
                requested,
                limit: Limit::Bar1,
                stats,
                ..
            } => format!(
                "BAR1 has no room for {requested} more bytes; unpin other memory, stop other programs that use BAR1, or set GDR_WINDOW_SLIDE=1 [{stats}]"
            ),
            Error::BarFull {
                limit: Limit::OpenFiles,
                cause,
                ..
            } => format!("{cause}; close some files, or raise `ulimit -n`"),
            Error::NoWindow { reasons, .. } => format!("this memory cannot be mapped ({reasons})"),
            Error::Invalid { what, .. } if what.starts_with("GDR_WINDOW_") => {
                return Self::bad_setting(error);
            }
            _ => error.to_string(),
        };
        Self::new(errno_of(&error), text)
    }
}
