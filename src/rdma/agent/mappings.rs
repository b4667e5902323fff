//! What the process may do with a range of host addresses. A copy that went beyond that would end
//! the process, at a peer's request.

use std::{
    fs,
    ops::Range,
    sync::Mutex,
    time::{Duration, Instant},
};

use crate::{
    process::{PerProcess, lock},
    rdma::error::{Result, system},
};

/// A reading takes milliseconds in a large process, and NIXL registers a list one range at a time.
/// So a reading serves again for this long, where it shows a range as writable.
const REUSE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rights {
    None,
    Read,
    ReadWrite,
}

/// The lines of `/proc/self/maps`. Their ends rise, but one that merged with its neighbour during
/// the reading overlaps that.
struct Mappings(Vec<(Range<u64>, Rights)>);

impl Mappings {
    fn parse(text: &str) -> Self {
        let mapping = |line: &str| {
            let (start, rest) = line.split_once('-')?;
            let (end, flags) = rest.split_once(' ')?;
            let rights = match flags.as_bytes() {
                [b'r', b'w', ..] => Rights::ReadWrite,
                [b'r', ..] => Rights::Read,
                _ => Rights::None,
            };
            let address = |digits| u64::from_str_radix(digits, 16).ok();
            Some((address(start)?..address(end)?, rights))
        };
        Self(text.lines().filter_map(mapping).collect())
    }

    /// Returns the least rights of any byte.
    fn rights(&self, mut rest: Range<u64>) -> Rights {
        let mut least = Rights::ReadWrite;
        while !rest.is_empty() {
            let next = self.0.partition_point(|(range, _)| range.end <= rest.start);
            match self.0.get(next) {
                Some((range, rights)) if range.contains(&rest.start) => {
                    least = least.min(*rights);
                    rest.start = range.end;
                }
                _ => return Rights::None,
            }
        }
        least
    }
}

pub(super) fn rights(address: u64, len: u64) -> Result<Rights> {
    static LAST_READING: PerProcess<Mutex<Option<(Instant, Mappings)>>> = PerProcess::new();
    let Some(end) = address.checked_add(len) else {
        return Ok(Rights::None);
    };
    let mut last = lock(LAST_READING.get());
    if let Some((read_at, mappings)) = &*last
        && read_at.elapsed() < REUSE
        && mappings.rights(address..end) == Rights::ReadWrite
    {
        return Ok(Rights::ReadWrite);
    }
    let text = fs::read("/proc/self/maps").map_err(system("reading /proc/self/maps"))?;
    let mappings = Mappings::parse(&String::from_utf8_lossy(&text));
    Ok(last
        .insert((Instant::now(), mappings))
        .1
        .rights(address..end))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_has_the_least_rights_of_its_mappings() {
        let text = "10-20 rw-p 0\n10-30 rw-p 0\n30-40 r--s 0 /a-b c\n40-50 ---p 0\n60-70 rw-p 0\n";
        for (range, expected) in [
            (0x18..0x30, Rights::ReadWrite),
            (0x18..0x31, Rights::Read),
            (0x60..0x70, Rights::ReadWrite),
            (0x55..0x55, Rights::ReadWrite),
            (0x0f..0x11, Rights::None),
            (0x38..0x41, Rights::None),
            (0x5f..0x61, Rights::None),
            (0x60..0x71, Rights::None),
        ] {
            assert_eq!(
                Mappings::parse(text).rights(range.clone()),
                expected,
                "{range:x?}"
            );
        }
    }
}
