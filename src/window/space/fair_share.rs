//! Divides BAR1 among the windows of several processes. No driver, no lock, no clock.

/// What another process's window asks for.
#[derive(Clone, Copy)]
pub(super) enum Peer {
    /// Its leases need `needed`, and it would use `wanted` in all.
    Active { needed: u64, wanted: u64 },
    /// It can give nothing back, and asks for no more.
    Stale { holds: u64 },
}

impl Peer {
    /// What it takes if every window may have `level`, and leases have the room that `room_for`
    /// gives them.
    fn takes(self, level: u64, room_for: fn(u64) -> u64) -> u64 {
        match self {
            Self::Active { needed, wanted } => level.min(wanted).max(room_for(needed)),
            Self::Stale { holds } => holds,
        }
    }
}

/// Leases may hold three quarters of a window.
fn window_for(leases: u64) -> u64 {
    leases.div_ceil(3) * 4
}

/// Returns our part of `usable`, if our leases need `needed`.
///
/// Each window gets the same, except that none gets more than it would use, and one with large
/// leases gets the room for them. Only the leases themselves, if they can all be had, push another
/// window below half of an equal share.
pub(super) fn fair_share(usable: u64, needed: u64, peers: &[Peer]) -> u64 {
    let highest_level = |room_for: fn(u64) -> u64| {
        let others = |level| {
            peers
                .iter()
                .map(|peer| peer.takes(level, room_for))
                .sum::<u64>()
        };
        let fits = |level: u64| level.max(room_for(needed)) + others(level) <= usable;
        let mut level = 0;
        let mut too_high = usable + 1;
        while level + 1 < too_high {
            let middle = level.midpoint(too_high);
            if fits(middle) {
                level = middle
            } else {
                too_high = middle
            }
        }
        fits(level).then_some(level)
    };
    let half_share = usable / (peers.len() as u64 + 1) / 2;
    let least = highest_level(|leases| leases).map_or(half_share, |level| level.min(half_share));
    let promised: u64 = peers.iter().map(|peer| peer.takes(least, |_| 0)).sum();
    highest_level(window_for)
        .unwrap_or(0)
        .max(least)
        .max(window_for(needed).min(usable.saturating_sub(promised)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUSY: Peer = Peer::Active {
        needed: 0,
        wanted: u64::MAX,
    };

    fn leasing(needed: u64) -> Peer {
        Peer::Active {
            needed,
            wanted: needed,
        }
    }

    #[test]
    fn busy_windows_share_equally_what_the_others_leave() {
        let doorbell = Peer::Stale { holds: 2 };
        assert_eq!(
            [0, 1, 7].map(|count| fair_share(188, 0, &vec![BUSY; count])),
            [188, 94, 23]
        );
        assert_eq!(
            [
                fair_share(188, 0, &[doorbell]),
                fair_share(188, 0, &[doorbell, BUSY])
            ],
            [186, 93]
        );
    }

    #[test]
    fn leases_get_their_room_and_only_they_push_others_below_half_a_share() {
        let shares = |lease| {
            [
                fair_share(188, lease, &[BUSY, BUSY]),
                fair_share(188, 0, &[leasing(lease), BUSY]),
            ]
        };
        assert_eq!(
            [75, 120, 140].map(shares),
            [[100, 44], [126, 31], [140, 24]]
        );
        assert_eq!(fair_share(188, 0, &[leasing(140), leasing(140)]), 31);
    }
}
