//! Lends the parts of many requests to one direction of a link.

use std::{ops::Range, sync::Arc, task::Waker, time::Instant};

use super::{
    Role,
    packed::Packed,
    registered::{NicLender, NicLoan, RingAllowance, Slider},
};
use crate::rdma::{
    counters::Meter,
    error::Result,
    protocol::Part,
    settings::Settings,
    transport::{
        Reach,
        tcp::{Region, Regions},
    },
};

/// How far the parts of one request have been lent.
pub(crate) struct Cursor {
    packed: Arc<Packed>,
    position: u64,
    slider: Slider,
}

impl Cursor {
    pub fn new(packed: Arc<Packed>) -> Self {
        Self {
            packed,
            position: 0,
            slider: Slider::default(),
        }
    }

    /// Returns how many bytes have yet to be lent.
    pub fn left(&self) -> u64 {
        self.packed.len() - self.position
    }
}

enum Backing {
    Region { _region: Region },
    Nic(NicLoan),
}

/// A part that the link may be using. Loans go back in the order in which they were made.
pub(crate) struct Loan {
    pub part: Part,
    positions: Range<u64>,
    backing: Backing,
}

enum Way {
    Tcp(Regions, Role),
    Nic(Box<NicLender>),
}

pub(crate) struct Lender(Way);

impl Lender {
    /// Returns the lender for sending, and the one for receiving.
    pub fn pair(
        reach: Reach,
        settings: &Settings,
        allowance: &RingAllowance,
        meter: &Meter,
    ) -> [Self; 2] {
        match reach {
            Reach::Nic { sources, targets } => [(Role::Send, sources), (Role::Receive, targets)]
                .map(|(role, nic)| {
                    Self(Way::Nic(Box::new(NicLender::new(
                        role, nic, settings, allowance, meter,
                    ))))
                }),
            Reach::Copying(regions) => {
                [Role::Send, Role::Receive].map(|role| Self(Way::Tcp(regions.clone(), role)))
            }
        }
    }

    /// Lends the cursor's next part, of up to `most` bytes. `None` means that an earlier loan must
    /// come back first.
    pub fn lend(&mut self, cursor: &mut Cursor, most: u64, waker: &Waker) -> Result<Option<Loan>> {
        let start = cursor.position;
        let wanted = start..start + most.min(cursor.left());
        let lent = match &mut self.0 {
            Way::Tcp(regions, role) => {
                let (part, _region) =
                    regions.add(cursor.packed.clone(), wanted, *role == Role::Receive);
                Some((part, Backing::Region { _region }))
            }
            Way::Nic(lender) => lender
                .lend(&cursor.packed, &mut cursor.slider, wanted, waker)?
                .map(|(part, loan)| (part, Backing::Nic(loan))),
        };
        Ok(lent.map(|(part, backing)| {
            cursor.position += part.len;
            Loan {
                part,
                positions: start..cursor.position,
                backing,
            }
        }))
    }

    /// Makes a part that the peer has written visible in the cursor's arrays, to kernels too.
    pub fn settle(&self, loan: &Loan, cursor: &Cursor) -> Result<()> {
        match (&self.0, &loan.backing) {
            (Way::Nic(lender), Backing::Nic(lent)) => {
                lender.settle(lent, &cursor.packed, loan.positions.clone())
            }
            _ => Ok(()),
        }
    }

    pub fn give_back(&mut self, loan: Loan) {
        if let (Way::Nic(lender), Backing::Nic(lent)) = (&mut self.0, loan.backing) {
            lender.give_back(lent, loan.part.len);
        }
    }

    /// Lets go of what has been idle for long, and returns when to call it again.
    pub fn tidy(&mut self, now: Instant) -> Option<Instant> {
        match &mut self.0 {
            Way::Tcp(..) => None,
            Way::Nic(lender) => lender.tidy(now),
        }
    }
}
