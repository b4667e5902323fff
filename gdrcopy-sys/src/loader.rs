//! Opens the library and checks its symbols.

use std::{error::Error, fmt};

use crate::Gdrapi;

/// The name under which every supported version of the library is installed.
pub const SONAME: &str = "libgdrapi.so.2";

/// Why [`load`] failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadError {
    /// The dynamic linker could not open the library.
    Open {
        /// What `dlerror` said.
        reason: String,
    },
    /// The library lacks a function that gdrcopy 2.3 has.
    MissingSymbol {
        /// The first such function.
        symbol: &'static str,
    },
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Open { reason } => write!(f, "cannot load {SONAME}: {reason}"),
            Self::MissingSymbol { symbol } => {
                write!(
                    f,
                    "{SONAME} has no `{symbol}`, so it is older than gdrcopy 2.3"
                )
            }
        }
    }
}

impl Error for LoadError {}

/// Opens [`SONAME`] from the dynamic linker's search path.
///
/// Every function of gdrcopy 2.3 can be called on the result. The method of a later function
/// panics if the library lacks it, so test the field of the same name first.
///
/// # Errors
///
/// [`LoadError::Open`] if the library cannot be opened, and [`LoadError::MissingSymbol`] if it
/// is too old.
pub fn load() -> Result<Gdrapi, LoadError> {
    // SAFETY: the soname identifies gdrcopy's ABI 2, which the bindings declare, and that
    // library's initialisers and finalisers have no preconditions.
    let api = unsafe { Gdrapi::new(SONAME) }.map_err(|error| LoadError::Open {
        // libloading keeps the text of `dlerror` in the error's source.
        reason: error.source().unwrap_or(&error).to_string(),
    })?;
    require_2_3(&api)?;
    Ok(api)
}

fn require_2_3(api: &Gdrapi) -> Result<(), LoadError> {
    macro_rules! require {
        ($($symbol:ident),+ $(,)?) => {$(
            if api.$symbol.is_err() {
                return Err(LoadError::MissingSymbol { symbol: stringify!($symbol) });
            }
        )+};
    }
    require!(
        gdr_open,
        gdr_close,
        gdr_pin_buffer,
        gdr_unpin_buffer,
        gdr_map,
        gdr_unmap,
        gdr_get_info,
        gdr_get_callback_flag,
        gdr_copy_to_mapping,
        gdr_copy_from_mapping,
        gdr_runtime_get_version,
        gdr_driver_get_version,
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_without_the_functions_is_refused_by_symbol() {
        // SAFETY: this program is loaded already, and none of the looked-up functions is called.
        let api = unsafe { Gdrapi::from_library(libloading::os::unix::Library::this()) }.unwrap();
        let error = require_2_3(&api).unwrap_err();
        assert_eq!(error, LoadError::MissingSymbol { symbol: "gdr_open" });
        assert!(error.to_string().contains("`gdr_open`"), "{error}");
    }

    #[test]
    fn loading_succeeds_or_gives_the_dynamic_linkers_reason() {
        match load() {
            Ok(api) => assert!(api.gdr_open.is_ok()),
            Err(LoadError::Open { reason }) => assert!(reason.contains(SONAME), "{reason}"),
            Err(other) => panic!("{other}"),
        }
    }
}
