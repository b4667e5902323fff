//! Shares a small BAR1 with the default budgets of other processes, through a [`Ledger`].
//!
//! Before it maps a slot, a window adds the bytes to its *claim* and then reads the others' claims. Of
//! two that race, at least one sees the other, so together they keep the headroom. Besides that, each
//! window in use regularly tells what it needs, and lowers its limit to its fair share.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use super::{
    Demand, Reading,
    fair_share::{Peer, fair_share},
};
use crate::{
    backend::{MapError, Shortage, Slot, Translation},
    device::ledger::Ledger,
    error::Limit,
    process::lock,
    stats::{Bar1, size},
};

/// The ledger's columns. Every release must keep their numbers and meanings.
#[derive(Clone, Copy)]
enum Column {
    /// The bytes of all slots, counting those being mapped or unmapped.
    Claimed = 0,
    /// The bytes that are surely mapped.
    Resident = 1,
    /// What the window's leases need.
    Least = 2,
    /// What the window would use. It is [`Ledger::MAX`] while the window is short of room.
    Most = 3,
    /// When it last set those two, in milliseconds of the Unix epoch.
    Updated = 4,
}

/// A window that has told nothing for this long is idle or stopped. It keeps what it holds, and no
/// room is set aside for it.
const STALE_AFTER: Duration = Duration::from_millis(1500);
/// How long a [`RecentPeak`] remembers, at the least.
const MEMORY: Duration = Duration::from_millis(600);
/// This many windows can start at once on an aperture that others have filled. Each takes a little of
/// the headroom, and together at most a quarter of it, until the others have given way.
const NEWCOMERS: u64 = 8;

/// The highest of the recent values of a figure.
#[derive(Default)]
struct RecentPeak {
    /// The peaks of the present period and of the one before.
    peaks: [u64; 2],
    period_start: Option<Instant>,
}

impl RecentPeak {
    fn update(&mut self, value: u64) -> u64 {
        let age = self.period_start.map_or(Duration::MAX, |start| start.elapsed());
        if age >= MEMORY {
            let previous = if age < 2 * MEMORY { self.peaks[0] } else { 0 };
            (self.peaks, self.period_start) = ([0, previous], Some(Instant::now()));
        }
        self.peaks[0] = self.peaks[0].max(value);
        self.peaks[0].max(self.peaks[1])
    }
}

#[derive(Default)]
struct State {
    /// Our numbers in the ledger, by column.
    own: [u64; 5],
    /// What all the windows may hold together, and how far newcomers may go past that.
    usable: u64,
    overdraft: u64,
    recent_usable: RecentPeak,
    recent_least: RecentPeak,
    recent_most: RecentPeak,
}

pub(super) struct Peers {
    ledger: Ledger,
    state: Mutex<State>,
}

fn unix_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64)
}

impl Peers {
    pub(super) fn new(ledger: Ledger) -> Self {
        Self { ledger, state: Mutex::default() }
    }

    /// A number that cannot be set only makes the shares less fair, so that is no error.
    fn set(&self, state: &mut State, column: Column, number: u64) {
        let old = std::mem::replace(&mut state.own[column as usize], number);
        _ = self.ledger.set(column as u8, old, number);
    }

    fn add(self: &Arc<Self>, state: &mut State, column: Column, bytes: u64) -> Entry {
        self.set(state, column, state.own[column as usize] + bytes);
        Entry { peers: self.clone(), column, bytes }
    }

    /// What all the windows, ours too, surely have mapped.
    pub(super) fn resident(&self) -> u64 {
        lock(&self.state).own[Column::Resident as usize] + self.ledger.sum_of_others(Column::Resident as u8)
    }

    /// Returns what the other windows ask for, and the sum of their claims.
    fn others(&self) -> (Vec<Peer>, u64) {
        let [claimed, least, most, updated] = [Column::Claimed, Column::Least, Column::Most, Column::Updated]
            .map(|column| HashMap::<u8, u64>::from_iter(self.ledger.others(column as u8)));
        let peer = |(place, &claimed): (&u8, &u64)| {
            let number = |column: &HashMap<u8, u64>| column.get(place).copied().unwrap_or(0);
            if number(&updated).abs_diff(unix_millis()) > STALE_AFTER.as_millis() as u64 {
                return Peer { least: claimed, most: claimed };
            }
            Peer { least: number(&least), most: number(&most).max(number(&least)).max(claimed) }
        };
        (claimed.iter().map(peer).filter(|peer| peer.most > 0).collect(), claimed.values().sum())
    }

    /// Tells the others of our demand, and returns our share. `resident_before` is from just before
    /// `bar1` was read, and `most` is the most that all may hold together.
    pub(super) fn share(&self, bar1: Bar1, resident_before: u64, demand: Demand, most: u64) -> Reading {
        let (resident, (peers, claimed)) = (self.resident().min(resident_before), self.others());
        let state = &mut *lock(&self.state);
        // Slots on their way in or out look like another program's, so each reading may be too low.
        let held = if peers.is_empty() { demand.mapped } else { resident };
        let usable = state.recent_usable.update(bar1.usable(held)).min(most);
        (state.usable, state.overdraft) = (usable, bar1.headroom() / 4);

        // Leases may hold three quarters of a window.
        let least = state.recent_least.update(demand.peak_leases.div_ceil(3) * 4);
        let would_use = state.recent_most.update(if demand.was_short { Ledger::MAX } else { 0 });
        self.set(state, Column::Least, least);
        self.set(state, Column::Most, would_use.max(demand.mapped));
        self.set(state, Column::Updated, unix_millis());

        let share = fair_share(usable, least, &peers).min(usable.saturating_sub(claimed));
        let to_start = if peers.is_empty() { 0 } else { demand.leased + state.overdraft / NEWCOMERS };
        Reading { alone: usable, now: share.max(to_start) }
    }

    /// Claims `bytes`, and maps them by `map` if all the claims fit.
    pub(super) fn map(
        self: &Arc<Self>,
        bytes: u64,
        map: impl FnOnce() -> Result<Box<dyn Slot>, MapError>,
    ) -> Result<Box<dyn Slot>, MapError> {
        let mut state = lock(&self.state);
        let claimed = self.add(&mut state, Column::Claimed, bytes);
        let (own, usable, overdraft) = (state.own[Column::Claimed as usize], state.usable, state.overdraft);
        drop(state);
        let others = self.ledger.sum_of_others(Column::Claimed as u8);
        if others > 0 && own + others > usable + if own <= overdraft / NEWCOMERS { overdraft } else { 0 } {
            let cause = format!(
                "other processes' windows hold {} of the {} that they share",
                size(others),
                size(usable)
            );
            return Err(MapError::Refused(Shortage { limit: Limit::Bar1, cause }));
        }
        let slot = map()?;
        let resident = self.add(&mut lock(&self.state), Column::Resident, bytes);
        Ok(Box::new(ClaimedSlot { _resident: resident, slot, _claimed: claimed }))
    }
}

/// Counts bytes in one of our columns until it is dropped.
struct Entry {
    peers: Arc<Peers>,
    column: Column,
    bytes: u64,
}

impl Drop for Entry {
    fn drop(&mut self) {
        let state = &mut *lock(&self.peers.state);
        self.peers.set(state, self.column, state.own[self.column as usize] - self.bytes);
    }
}

/// Fields drop in order, so the slot is claimed for longer than it is mapped, and resident for less long.
struct ClaimedSlot {
    _resident: Entry,
    slot: Box<dyn Slot>,
    _claimed: Entry,
}

impl Slot for ClaimedSlot {
    fn translation(&self) -> Translation {
        self.slot.translation()
    }
}
