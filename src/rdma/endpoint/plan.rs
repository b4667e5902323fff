//! What a request is to do, and the checks that come before it is sent.

use std::{collections::HashMap, ops::Range};

use crate::{
    StreamMark,
    copy::{any_overlap, survivors},
    range,
    rdma::{
        error::{Error, Result},
        limits,
        memory::{Array, Packed},
        protocol::wire::{MAX_POSITION, Order, Refusal, RemotePart},
    },
};

/// One range of a request. Its figures are in bytes.
///
/// It has the layout of `[u64; 3]`, and is `bytemuck::Pod`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Row {
    /// Where it starts in the local array.
    pub local_offset: u64,
    /// Where it starts in the peer's array.
    pub remote_offset: u64,
    /// Its length, which may be zero.
    pub len: u64,
}

impl From<[u64; 3]> for Row {
    fn from(figures: [u64; 3]) -> Self {
        bytemuck::cast(figures)
    }
}

#[derive(Clone, derive_more::Debug)]
struct Part {
    name: String,
    local: Array,
    #[debug("{}", rows.len())]
    rows: Vec<Row>,
    is_whole: bool,
}

/// What a request is to do. Give it to [`Peer::submit`](super::Peer::submit).
///
/// It has any number of *parts*, each between a local array and one of the peer's names. Its rows
/// take effect as if in order, so where two have the same destination, the later one wins.
#[derive(Clone, Debug)]
#[must_use]
pub struct Plan {
    is_read: bool,
    parts: Vec<Part>,
    message: Option<Vec<u8>>,
    marks: Vec<StreamMark>,
}

impl Plan {
    /// A request that copies from the peer's arrays to local ones.
    pub fn read() -> Self {
        Self {
            is_read: true,
            ..Self::write()
        }
    }

    /// A request that copies from local arrays to the peer's.
    pub fn write() -> Self {
        Self {
            is_read: false,
            parts: Vec::new(),
            message: None,
            marks: Vec::new(),
        }
    }

    /// Adds a part that moves all of `local`. The peer's array must have the same length.
    pub fn whole(self, name: impl Into<String>, local: impl Into<Array>) -> Self {
        let local = local.into();
        let rows = vec![[0, 0, local.len()].into()];
        self.part(name.into(), local, rows, true)
    }

    /// Adds a part that moves these rows.
    pub fn rows(
        self,
        name: impl Into<String>,
        local: impl Into<Array>,
        rows: impl Into<Vec<Row>>,
    ) -> Self {
        self.part(name.into(), local.into(), rows.into(), false)
    }

    fn part(mut self, name: String, local: Array, rows: Vec<Row>, is_whole: bool) -> Self {
        self.parts.push(Part {
            name,
            local,
            rows,
            is_whole,
        });
        self
    }

    /// Gives the peer this notification once the request has succeeded, and never otherwise. With
    /// no parts, the request is only a notification, and those arrive in the order of their calls.
    ///
    /// If the connection is lost between the last byte and the peer's confirmation, the request
    /// succeeds, and its notification may be lost with the connection.
    pub fn notify(mut self, message: impl Into<Vec<u8>>) -> Self {
        self.message = Some(message.into());
        self
    }

    /// Makes the request begin only once this work has ended. Nobody blocks for that.
    pub fn after(mut self, mark: StreamMark) -> Self {
        self.marks.push(mark);
        self
    }

    fn check_limits(&self) -> Result<()> {
        let rows = || self.parts.iter().flat_map(|part| &part.rows);
        let len = rows().fold(0, |len: u64, row| len.saturating_add(row.len));
        for (what, count, limit) in [
            ("parts", self.parts.len(), limits::PARTS),
            ("rows", rows().count(), limits::ROWS),
            (
                "bytes in its message",
                self.message.as_ref().map_or(0, Vec::len),
                limits::MESSAGE_LEN,
            ),
        ] {
            if count > limit {
                let reason = format!("it has {count} {what}, and the limit is {limit}");
                return Err(Error::invalid("request", reason));
            }
        }
        self.parts.iter().try_for_each(Part::check)?;
        if len > MAX_POSITION {
            return Err(Error::invalid(
                "request",
                "its rows have more than 2^61 bytes in all",
            ));
        }
        Ok(())
    }

    /// Cuts out every byte that a later row overwrites, since the rows move in any order.
    fn make_disjoint(&mut self) {
        // Each list has the parts whose destinations can meet, with the address of each.
        let mut spaces: HashMap<_, Vec<_>> = HashMap::new();
        for (index, part) in self.parts.iter().enumerate() {
            let (space, address) = match part.local.location() {
                (space, address) if self.is_read => ((space, String::new()), address),
                _ => ((0, part.name.clone()), 0),
            };
            spaces.entry(space).or_default().push((index, address));
        }
        for parts in spaces.into_values() {
            let rows = || {
                let of_part = |&(index, address): &(usize, u64)| {
                    let rows = self.parts[index].rows.iter().filter(|row| row.len > 0);
                    rows.map(move |&row| (index, address, row))
                };
                parts.iter().flat_map(of_part)
            };
            let destination = |(_, address, row): (usize, u64, Row)| {
                let offset = if self.is_read {
                    row.local_offset
                } else {
                    row.remote_offset
                };
                address + offset..address + offset + row.len
            };
            if !any_overlap(rows().map(destination).collect()) {
                continue;
            }
            let rows = Vec::from_iter(rows());
            let cut = |at: usize, kept: Range<u64>| {
                let (index, _, row) = rows[at];
                let figures = [
                    row.local_offset + kept.start,
                    row.remote_offset + kept.start,
                    range::len(&kept),
                ];
                (index, Row::from(figures))
            };
            let kept = survivors(rows.len(), |at| destination(rows[at]), cut);
            for &(index, _) in &parts {
                self.parts[index].rows.clear();
            }
            for (index, row) in kept {
                self.parts[index].rows.push(row);
            }
        }
    }

    /// Checks all that this side can check, on the caller's thread.
    pub(super) fn prepare(mut self) -> Result<Prepared> {
        self.check_limits()?;
        let labels = Vec::from_iter(self.parts.iter().map(Part::label));
        if !matches!(&self.parts[..], [Part { rows, .. }] if rows.len() == 1) {
            self.make_disjoint();
        }
        let mut packed = Packed::default();
        let mut parts = Vec::with_capacity(labels.len());
        for (part, label) in self.parts.into_iter().zip(&labels) {
            packed.push(
                part.local,
                part.rows.iter().map(|row| [row.local_offset, row.len]),
            );
            parts.push(RemotePart {
                name: part.name,
                extent: label.extent,
                is_whole: part.is_whole,
                rows: Vec::from_iter(part.rows.iter().map(|row| [row.remote_offset, row.len])),
            });
        }
        Ok(Prepared {
            order: Order {
                is_read: self.is_read,
                parts,
                message: self.message,
                bytes: Vec::new(),
            },
            packed,
            labels,
            marks: self.marks,
        })
    }
}

/// Refuses a name that is past the limit.
pub(in crate::rdma) fn check_name(name: &str) -> Result<()> {
    if name.len() > limits::NAME_LEN {
        let reason = format!(
            "it has {} bytes, and the limit is {}",
            name.len(),
            limits::NAME_LEN
        );
        return Err(Error::invalid("name", reason));
    }
    Ok(())
}

impl Part {
    fn check(&self) -> Result<()> {
        check_name(&self.name)?;
        for (index, row) in self.rows.iter().enumerate() {
            let end = row.local_offset.saturating_add(row.len);
            if end > self.local.len() {
                return Err(Error::RowOutOfBounds {
                    name: self.name.clone(),
                    row: index,
                    end,
                    len: self.local.len(),
                    is_remote: false,
                });
            }
            if row.remote_offset > MAX_POSITION {
                let reason = format!(
                    "row {index} for {:?} starts at byte {} of the peer's array, past any array's end",
                    self.name, row.remote_offset
                );
                return Err(Error::invalid("request", reason));
            }
        }
        Ok(())
    }

    fn label(&self) -> Label {
        let ends = self.rows.iter().map(|row| row.remote_offset + row.len);
        let (farthest_row, extent) = ends
            .enumerate()
            .max_by_key(|&(_, end)| end)
            .unwrap_or_default();
        Label {
            name: self.name.clone(),
            extent,
            farthest_row: (!self.is_whole).then_some(farthest_row),
        }
    }
}

/// What it takes to explain the peer's refusal of a part.
pub(super) struct Label {
    name: String,
    extent: u64,
    /// The row that ends at `extent`, unless the whole array moves.
    farthest_row: Option<usize>,
}

/// Turns the peer's refusal of a request with these parts into our error.
pub(super) fn explain(refusal: Refusal, labels: &[Label]) -> Error {
    let about = |part: u32, error: &dyn Fn(String, &Label) -> Error| {
        let unknown = || Error::protocol("it refuses a part that the request does not have");
        labels
            .get(part as usize)
            .map_or_else(unknown, |label| error(label.name.clone(), label))
    };
    match refusal {
        Refusal::UnknownName { part } | Refusal::Withdrawn { part } => {
            about(part, &|name, _| Error::NotExposed { name })
        }
        Refusal::ReadOnly { part } => about(part, &|name, _| Error::ReadOnly { name }),
        Refusal::Size { part, len } => about(part, &|name, label| match label.farthest_row {
            Some(row) => Error::RowOutOfBounds {
                name,
                row,
                end: label.extent,
                len,
                is_remote: true,
            },
            None => Error::LengthsDiffer {
                name,
                local: label.extent,
                remote: len,
            },
        }),
        Refusal::TooManyNotifications => Error::Unserved {
            reason: format!(
                "it has {} notifications, or {} MiB of them, that its program has not taken",
                limits::NOTIFICATIONS,
                limits::NOTIFICATION_BYTES >> 20
            ),
        },
        Refusal::Cancelled => Error::Cancelled,
        Refusal::Failed { reason } => Error::Unserved { reason },
    }
}

/// A plan that has been checked, with the two ends' rows apart.
pub(super) struct Prepared {
    pub order: Order,
    pub packed: Packed,
    pub labels: Vec<Label>,
    pub marks: Vec<StreamMark>,
}
