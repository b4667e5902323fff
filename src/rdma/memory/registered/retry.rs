//! When a path that has failed is next tried.

use std::time::{Duration, Instant};

use crate::{Error, ErrorKind};

/// The pause doubles from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(30)];

/// Holds the time of the latest failure, and the pause after it.
#[derive(Default)]
pub(super) struct Retry(Option<(Instant, Duration)>);

impl Retry {
    pub fn is_due(&self) -> bool {
        self.0
            .is_none_or(|(failed_at, pause)| failed_at.elapsed() >= pause)
    }

    pub fn postpone(&mut self) {
        let pause = self.0.map_or(PAUSES[0], |(_, pause)| 2 * pause);
        self.0 = Some((Instant::now(), pause.min(PAUSES[1])));
    }

    /// Does that after a failure to register. Room comes and goes with other peers, so its lack
    /// never lengthens the pause.
    pub fn postpone_after(&mut self, error: &Error) {
        if error.kind() == ErrorKind::NoRoom {
            *self = Self::default();
        }
        self.postpone();
    }
}
