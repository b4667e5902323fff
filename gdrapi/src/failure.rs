//! Why a call failed, as gdrcopy's return code and as text for the log.

use std::{
    env,
    ffi::c_int,
    fmt::Display,
    io::{self, Write},
};

use gdr_window::{Error, Limit, guest::Uncancellable};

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
            _ = io::stderr().write_all(
                format!("gdr-window: {call} fails with {code}: {}\n", self.text).as_bytes(),
            );
        }
    }
}

/// Whether an error means that the budget or BAR1 has no room.
pub fn is_lack_of_room(error: &Error) -> bool {
    match error {
        Error::Partial { cause, .. } => is_lack_of_room(cause),
        Error::BarFull {
            limit: Limit::OpenFiles,
            ..
        } => false,
        _ => matches!(
            error,
            Error::LeaseTooLong { .. } | Error::Leased { .. } | Error::BarFull { .. }
        ),
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        const REMEDY: &str = "unpin other memory, raise GDR_WINDOW_BUDGET, or set GDR_WINDOW_SLIDE=1 to map past the budget";
        match &error {
            // The library's own remedies for these name its Rust API.
            Error::LeaseTooLong { len, max, .. } => Self::new(
                libc::ENOMEM,
                format!("{len} bytes do not fit the BAR1 budget, which allows {max}; {REMEDY}"),
            ),
            Error::Leased {
                requested,
                limit: Limit::Budget,
                stats,
                ..
            } => Self::new(
                libc::ENOMEM,
                format!("there is no room for {requested} more bytes; {REMEDY} [{stats}]"),
            ),
            Error::Leased {
                requested,
                limit: Limit::Bar1,
                stats,
                ..
            } => Self::new(
                libc::ENOMEM,
                format!(
                    "BAR1 has no room for {requested} more bytes; unpin other memory, stop other programs that use BAR1, or set GDR_WINDOW_SLIDE=1 [{stats}]"
                ),
            ),
            Error::BarFull {
                limit: Limit::OpenFiles,
                cause,
                ..
            } => Self::new(
                libc::EMFILE,
                format!("{cause}; close some files, or raise `ulimit -n`"),
            ),
            Error::NoWindow { reasons, .. } => {
                Self::invalid(format!("this memory cannot be mapped ({reasons})"))
            }
            Error::Invalid { what, .. } if what.starts_with("GDR_WINDOW_") => {
                Self::bad_setting(error)
            }
            Error::NotDeviceMemory { .. } | Error::OutOfBounds { .. } | Error::Freed { .. } => {
                Self::invalid(error)
            }
            Error::OutOfMemory { .. } | Error::AddressSpace { .. } => {
                Self::new(libc::ENOMEM, error)
            }
            _ if is_lack_of_room(&error) => Self::new(libc::ENOMEM, error),
            Error::Forked => Self::new(libc::EACCES, error),
            Error::NoGpu { .. } | Error::NoSuchGpu { .. } => Self::new(libc::ENODEV, error),
            _ => Self::new(libc::EIO, error),
        }
    }
}
