//! Keeps strangers from flooding a log with failed handshakes.

use std::{
    collections::HashMap,
    mem::{self, Discriminant},
    time::{Duration, Instant},
};

use crate::rdma::error::Error;

const PER_PERIOD: usize = 10;
const PERIOD: Duration = Duration::from_secs(60);

/// Each kind of error has a ration of its own, so that a flood of one kind does not hide the
/// others.
#[derive(Default)]
pub(crate) struct Ration(HashMap<Discriminant<Error>, (Instant, usize)>);

impl Ration {
    /// Counts a failure, and says whether it may be reported.
    pub fn allows(&mut self, error: &Error, now: Instant) -> bool {
        let (since, count) = self.0.entry(mem::discriminant(error)).or_insert((now, 0));
        if now - *since >= PERIOD {
            (*since, *count) = (now, 0);
        }
        *count += 1;
        *count <= PER_PERIOD
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_gets_ten_reports_a_minute() {
        let mut ration = Ration::default();
        let start = Instant::now();
        let mut allowed = |error, seconds| {
            let now = start + Duration::from_secs(seconds);
            (0..100).filter(|_| ration.allows(&error, now)).count()
        };
        assert_eq!(allowed(Error::Tampered, 0), 10);
        assert_eq!(allowed(Error::Tampered, 59), 0);
        assert_eq!(allowed(Error::Closed, 59), 10);
        assert_eq!(allowed(Error::Tampered, 60), 10);
    }
}
