use memmap2::{MmapMut, MmapRaw};

use super::*;

const SIZE: usize = 12 * PAGE;
const GUARD: u8 = 0xEE;

/// Runs `access` on a span of anonymous memory, and returns all of that memory afterwards.
fn with_span(start: usize, len: usize, access: impl FnOnce(VolatileSlice)) -> Vec<u8> {
    let mut memory = MmapMut::map_anon((start + len + LINE).min(SIZE)).unwrap();
    memory.fill(GUARD);
    let memory = MmapRaw::from(memory);
    // SAFETY: `memory` outlives the span and is only reached through pointers.
    access(unsafe {
        VolatileSlice::new(
            (memory.as_ptr().expose_provenance() + start) as u64,
            len as u64,
        )
    });
    full_fence();
    // SAFETY: the span is gone, and the mapping is initialised.
    unsafe { std::slice::from_raw_parts(memory.as_ptr(), memory.len()) }.to_vec()
}

fn assert_holds(memory: &[u8], start: usize, expected: &[u8]) {
    let end = start + expected.len();
    assert!(
        memory[start..end] == *expected,
        "{} bytes at {start}",
        expected.len()
    );
    assert!(
        memory[..start]
            .iter()
            .chain(&memory[end..])
            .all(|&byte| byte == GUARD)
    );
}

fn round_trips_at_every_alignment(name: &str) {
    let routine = Routine::available()
        .find(|routine| routine.name == name)
        .expect("the CPU lacks it");
    let source: Vec<u8> = (0..SIZE).map(|at| (at % 223) as u8).collect();
    let round_trip = |start: usize, host: usize, len: usize| {
        let src = &source[host..host + len];
        let mut back = vec![GUARD; host + len + LINE];
        let memory = with_span(start, len, |span| {
            span.using(routine).write(src);
            full_fence();
            span.using(routine).read(&mut back[host..host + len]);
        });
        assert_holds(&memory, start, src);
        assert_holds(&back, host, src);
    };
    for start in 0..LINE {
        (0..=3 * LINE).for_each(|len| round_trip(start, len % LINE, len));
        for host in 0..LINE {
            round_trip(start, host, 200);
        }
        for len in [4 * PAGE - 1, 4 * PAGE, 4 * PAGE + LINE, 9 * PAGE + 77] {
            round_trip(start, LINE - 1 - start, len);
        }
    }
}

#[test]
fn every_routine_of_this_cpu_round_trips_at_every_alignment() {
    for routine in Routine::available() {
        round_trips_at_every_alignment(routine.name);
    }
}

#[test]
#[ignore = "needs a CPU with AVX-512"]
fn avx512_round_trips_at_every_alignment() {
    round_trips_at_every_alignment("avx512f");
}

#[test]
fn fill_covers_exactly_its_bytes() {
    for start in 0..LINE {
        for len in [0, 1, 63, 64, 65, PAGE, 2 * PAGE + 5] {
            assert_holds(
                &with_span(start, len, |span| span.fill(7, len)),
                start,
                &vec![7; len],
            );
        }
    }
}

#[test]
fn accesses_stop_at_the_end_of_the_span() {
    let memory = with_span(8, 5, |span| {
        span.write(&[1; 100]);
        span.store(8, 0);
    });
    assert_holds(&memory, 8, &[1; 5]);
}

#[test]
fn host_copies_move_exactly_their_bytes_at_every_alignment() {
    let source: Vec<u8> = (0..SIZE).map(|at| (at % 223) as u8).collect();
    for copy in [host::copy_non_temporal, host::copy_cached] {
        for start in 0..LINE {
            for len in [0, 1, 63, 64, 65, 200, 9 * PAGE + 77] {
                let src = &source[LINE - start..][..len];
                let mut memory = vec![GUARD; start + len + LINE];
                copy(&mut memory[start..start + len], src);
                assert_holds(&memory, start, src);
            }
        }
    }
}
