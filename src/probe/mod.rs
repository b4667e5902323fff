//! What this machine offers, and why the rest does not work. `gdr-window doctor` prints it.
//!
//! Only [`Card::backends`] makes a CUDA context, and only on that card. Nothing here fills BAR1.
//! A reason is text for people, with its remedy; its wording may change.
//!
//! ```
//! use gdr_window::probe::{Card, Host};
//!
//! # let sim = gdr_window::sim::Sim::new()?;
//! # let cards = [Card::simulated(&sim)];
//! # /*
//! let cards = Card::all()?;
//! # */
//! for card in &cards {
//!     println!("{}: a default budget of {} bytes", card.name, card.default_budget);
//! }
//! for (backend, works) in cards[0].backends()? {
//!     println!("{backend}: {works:?}");
//! }
//! println!("ulimit -v: {:?}", Host::read().address_space_limit);
//! # Ok::<(), gdr_window::Error>(())
//! ```

mod card;
mod host;

use std::{fs, path::Path};

pub use self::{card::Card, host::Host};

/// A one-line file of sysfs or procfs.
fn read_line(path: impl AsRef<Path>) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().into())
}
