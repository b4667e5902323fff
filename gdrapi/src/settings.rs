//! The drop-in's own environment variable.

use std::env;

use crate::failure::{Failure, Result};

/// Whether a mapping that does not fit the budget is to slide.
pub fn may_slide() -> Result<bool> {
    let value = env::var_os("GDR_WINDOW_SLIDE").unwrap_or_default();
    let value = value.to_string_lossy();
    match value.trim().to_ascii_lowercase().as_str() {
        "1" | "on" | "true" | "yes" => Ok(true),
        "" | "0" | "off" | "false" | "no" => Ok(false),
        _ => Err(Failure::bad_setting(format!(
            "invalid GDR_WINDOW_SLIDE: {value:?} is not 1 or 0"
        ))),
    }
}
