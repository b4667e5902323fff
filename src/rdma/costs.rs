//! Chooses between registering a range and staging it, by what each has cost this connection.

use std::time::Duration;

use crate::KIB;

/// A shorter range is always staged: copying it takes less time than any NIC needs to register it.
const SMALL: u64 = 256 * KIB;
/// The dearer way is tried again once the cheaper one has cost this many times as much. So a slow
/// registration that has passed is found out, and the trials add at most a fiftieth.
const TRIAL_INTERVAL: f64 = 50.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Way {
    Direct,
    Staged,
}

/// The costs of the ranges whose lengths have the same highest bit, in seconds for each byte.
#[derive(Clone, Copy, Default)]
struct SizeClass {
    direct: Option<f64>,
    staged: Option<f64>,
    /// What has been spent since the dearer way was last tried.
    spent: f64,
}

/// A cost is the time that the connection's own thread has spent on registrations or on copies. It
/// leaves out the waits for the peer and the wire, which are the same both ways.
#[derive(Default)]
pub(super) struct Costs(Vec<SizeClass>);

impl Costs {
    fn class(&mut self, len: u64) -> Option<&mut SizeClass> {
        let index = (len / SMALL).checked_ilog2()? as usize;
        self.0.resize(self.0.len().max(index + 1), SizeClass::default());
        self.0.get_mut(index)
    }

    pub(super) fn choose(&mut self, len: u64) -> Way {
        let Some(class) = self.class(len) else { return Way::Staged };
        let Some(direct) = class.direct else { return Way::Direct };
        let Some(staged) = class.staged else { return Way::Staged };
        class.spent += direct.min(staged);
        let is_trial = class.spent > TRIAL_INTERVAL * direct.max(staged);
        if is_trial {
            class.spent = 0.0;
        }
        if (direct <= staged) != is_trial { Way::Direct } else { Way::Staged }
    }

    pub(super) fn record(&mut self, way: Way, len: u64, spent: Duration) {
        let Some(class) = self.class(len) else { return };
        let known = if way == Way::Direct { &mut class.direct } else { &mut class.staged };
        // Noise only adds time, so a lower cost is believed at once and a higher one by steps.
        let cost = spent.as_secs_f64() / len as f64;
        *known = Some(known.map_or(cost, |known| cost.min(known * 1.25)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MIB;

    /// Sends `count` ranges, and returns how many were registered.
    fn run(costs: &mut Costs, len: u64, count: usize, direct_micros: u64, staged_micros: u64) -> usize {
        let send = |_: &usize| {
            let way = costs.choose(len);
            let micros = if way == Way::Direct { direct_micros } else { staged_micros };
            costs.record(way, len, Duration::from_micros(micros));
            way == Way::Direct
        };
        (0..count).filter(send).count()
    }

    #[test]
    fn small_ranges_and_slow_registrations_are_staged() {
        let mut costs = Costs::default();
        assert_eq!(run(&mut costs, 4 * KIB, 2000, 1, 10), 0);
        assert_eq!(run(&mut costs, 0, 1, 1, 10), 0);
        assert_eq!(run(&mut costs, MIB, 2000, 6000, 100), 1);
        assert_eq!(run(&mut costs, 1024 * MIB, 100, 6000, 100_000), 99);
    }

    #[test]
    fn the_choice_follows_a_change_either_way() {
        let mut costs = Costs::default();
        run(&mut costs, MIB, 10, 1000, 100);
        assert!(run(&mut costs, MIB, 1000, 50, 100) > 450);
        assert!(run(&mut costs, MIB, 100, 6000, 100) < 10);
    }
}
