//! What the two test programs share.
#![allow(dead_code, reason = "each test program uses a part of this module")]

pub mod cuda;
pub mod doubles;
pub mod effort;
pub mod kit;
