//! `gdr-window send`, `recv` and `netbw`, as a user runs them.

mod access;
mod addresses;
mod netbw;
mod shell;
mod transfers;
mod usage;
