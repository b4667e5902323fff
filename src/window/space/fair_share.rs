//! Divides BAR1 among the windows of several processes. No driver, no lock, no clock.

/// What another process's window asks for.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    /// What its leases need, or all that it holds if it cannot give any back.
    pub(super) least: u64,
    /// What it would use, which is no less than `least`.
    pub(super) most: u64,
}

/// Returns our part of `usable`, if our leases need `least`.
///
/// Each window gets the same, except that none gets more than it would use, and leases get what they
/// need. Leases cannot push another window below half of an equal share, once they have let go.
pub(super) fn fair_share(usable: u64, least: u64, peers: &[Peer]) -> u64 {
    let total_at = |level: u64| {
        level.max(least) + peers.iter().map(|peer| level.clamp(peer.least, peer.most)).sum::<u64>()
    };
    let (mut level, mut too_high) = (0, usable + 1);
    while level + 1 < too_high {
        let middle = level.midpoint(too_high);
        *(if total_at(middle) <= usable { &mut level } else { &mut too_high }) = middle;
    }
    let half_share = usable / (peers.len() as u64 + 1) / 2;
    let promised: u64 = peers.iter().map(|peer| peer.most.min(half_share)).sum();
    level.max(half_share).max(least.min(usable - promised))
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUSY: Peer = Peer { least: 0, most: u64::MAX };

    #[test]
    fn busy_windows_share_equally_what_the_others_leave() {
        let doorbell = Peer { least: 2, most: 2 };
        assert_eq!([0, 1, 7].map(|count| fair_share(188, 0, &vec![BUSY; count])), [188, 94, 23]);
        assert_eq!([fair_share(188, 0, &[doorbell]), fair_share(188, 0, &[doorbell, BUSY])], [186, 93]);
    }

    #[test]
    fn leases_get_what_they_need_but_leave_each_window_half_a_share() {
        let leasing = |least| Peer { least, most: least };
        assert_eq!(
            [fair_share(188, 100, &[BUSY, BUSY]), fair_share(188, 0, &[leasing(100), BUSY])],
            [100, 44]
        );
        assert_eq!(
            [fair_share(188, 188, &[BUSY, BUSY]), fair_share(188, 0, &[leasing(188), BUSY])],
            [126, 31]
        );
    }
}
