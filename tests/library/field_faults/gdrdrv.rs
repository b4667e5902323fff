//! Faults of gdrcopy's kernel module: handles that wrap, and mappings that are revoked.

use std::{io::Read, time::Duration};

use gdr_window::{Buffer, Error, GIB, Gpu, MIB, Route};

use crate::support::{
    cuda::{Context, Plain, adopt, download},
    doubles::{self, Doubles, Setup, count, gdrcopy},
    kit::{PAGE, eventually, round_trip, sound_nic},
};

/// Opens a GPU with so large a BAR1 that 16 TiB of pins take only a few thousand calls.
fn with_large_pins(
    setup: Setup,
    body: impl FnOnce(&Buffer, &mut dyn FnMut() -> gdr_window::Result<()>),
) {
    Doubles::new(setup)
        .knob("pin_limit", 8 << 30)
        .knob("race_micros", 0)
        .run_cleanly(|| {
            let gpu = Gpu::builder().budget(8 * GIB).threads(0).open().unwrap();
            let small = gpu.alloc(MIB).unwrap();
            let large = gpu.alloc(4 * GIB).unwrap();
            body(&small, &mut || {
                large.lease(..).map(drop).map(|()| gpu.trim())
            });
        });
}

#[test]
fn bytes_reach_the_right_page_after_16_tib_of_pins() {
    for setup in [Setup::Gdrapi23, Setup::Gdrapi26] {
        with_large_pins(setup, |buffer, pin_4_gib| {
            let oldest = buffer.lease(0..8).unwrap();
            (0..4200).for_each(|_| pin_4_gib().unwrap());
            round_trip(buffer, Route::Window, 3 * PAGE, PAGE);
            oldest.publish_u32(0, 0x0403_0201).unwrap();
            assert_eq!(download_in_context(buffer), [1, 2, 3, 4]);
            // Only the oldest pin's connection and the newest one are still open.
            assert_eq!(count("gdr_connections"), 2);
        });
    }
}

fn download_in_context(buffer: &Buffer) -> Vec<u8> {
    let _context = Context::of(0);
    download(buffer.device_ptr(), 4)
}

#[test]
fn pins_stop_short_of_the_wrap_while_no_new_connection_opens() {
    with_large_pins(Setup::Gdrapi26, |buffer, pin_4_gib| {
        let _oldest = buffer.lease(0..8).unwrap();
        doubles::set("gdr_open_fails", 1);
        let (pins, error) = (0..)
            .find_map(|pins| Some((pins, pin_4_gib().err()?)))
            .unwrap();
        assert!(
            pins > 4000
                && matches!(
                    error,
                    Error::Call {
                        call: "gdr_open",
                        ..
                    }
                ),
            "{pins}: {error}"
        );
        doubles::set("gdr_open_fails", 0);
        pin_4_gib().unwrap();
    });
}

/// Both versions revoke the mapping at the free, and a check of the callback flag comes too early.
fn with_revocation(body: impl Fn()) {
    for doubles in [
        Doubles::new(Setup::Gdrapi23),
        gdrcopy().knob("gdr_not_persistent", 1),
    ] {
        doubles
            .knob("free_while_pinned", 1)
            .knob("gdr_late_callback_flag", 1)
            .run_cleanly(|| {
                let _context = Context::of(0);
                body();
            });
    }
}

#[test]
fn no_eviction_reads_a_revoked_mapping() {
    let evictions: [fn(&Gpu); 3] = [
        |_| eventually("the idle slot was unmapped", || count("pins") == 0),
        Gpu::trim,
        |gpu| round_trip(&gpu.alloc(4 * MIB).unwrap(), Route::Window, 0, 4 * MIB),
    ];
    with_revocation(|| {
        for evict in evictions {
            let gpu = Gpu::builder()
                .budget(MIB)
                .idle_timeout(Some(Duration::from_millis(100)))
                .open()
                .unwrap();
            let memory = Plain::new(2 * MIB);
            let buffer = adopt(&gpu, memory.0, 2 * MIB).unwrap();
            buffer.write_via(Route::Window, 0, &[1; 64]).unwrap();
            drop(memory);
            evict(&gpu);
            drop(buffer);
            gpu.close().unwrap();
        }
    });
}

#[test]
fn every_access_after_the_free_gives_freed_with_or_without_a_slot() {
    with_revocation(|| {
        for keeps_its_slot in [true, false] {
            let gpu = Gpu::builder().idle_timeout(None).open().unwrap();
            let memory = Plain::new(2 * MIB);
            let buffer = adopt(&gpu, memory.0, 2 * MIB).unwrap();
            let nic = sound_nic();
            let range = buffer.register(.., nic.clone()).unwrap();
            let mut cursor = buffer.cursor();
            buffer.write_via(Route::Window, 0, &[1; 64]).unwrap();
            (0..2).for_each(|_| cursor.read_exact(&mut [0; 8]).unwrap());
            if !keeps_its_slot {
                gpu.trim();
            }
            drop(memory);
            let calls = [
                buffer.flush(),
                range.flush(),
                range.lease(0..8).map(drop),
                buffer.register(.., nic).map(drop),
            ];
            assert!(
                calls
                    .iter()
                    .all(|call| matches!(call, Err(Error::Freed { .. }))),
                "{calls:?}"
            );
            assert!(
                cursor
                    .read(&mut [0])
                    .unwrap_err()
                    .to_string()
                    .contains("has been freed")
            );
        }
    });
}

#[test]
fn a_flush_covers_a_revocable_slot_that_was_unmapped_without_one() {
    with_revocation(|| {
        let gpu = Gpu::builder().open().unwrap();
        let memory = Plain::new(2 * MIB);
        for (buffer, reads) in [
            (adopt(&gpu, memory.0, 2 * MIB).unwrap(), 1),
            (gpu.alloc(MIB).unwrap(), 0),
        ] {
            buffer.write_via(Route::Window, 0, &[1; 64]).unwrap();
            gpu.trim();
            let before = gpu.stats().engine_bytes;
            (0..2).for_each(|_| buffer.flush().unwrap());
            assert_eq!(gpu.stats().engine_bytes - before, reads);
        }
    });
}
