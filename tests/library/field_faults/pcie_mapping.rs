//! The flush after a NIC's write on a Grace host, where CUDA reports that none is needed.

use gdr_window::{
    Buffer, Gpu, MIB,
    nic::{NicRange, Registration},
};

use crate::support::{
    doubles::{self, Doubles, Setup, count},
    kit::{PAGE, registrar, sound_nic},
};

const PCIE_PINS: &str = "calls.gdr_pin_buffer_v2";
const ENGINE_READS: &str = "calls.cuMemcpyDtoHAsync_v2";

fn on_grace(setup: Setup, body: impl FnOnce(&Gpu, &Buffer)) {
    Doubles::new(setup)
        .knob("needs_pcie_mapping", 1)
        .run_cleanly(|| {
            let builder = Gpu::builder().budget(4 * MIB).idle_timeout(None);
            let gpu = builder.open().unwrap();
            body(&gpu, &gpu.alloc(16 * MIB).unwrap());
            gpu.close().unwrap();
        });
}

/// Returns a range that has had a piece exported over PCIe, and has nothing registered now.
fn written_over_pcie(gpu: &Gpu, buffer: &Buffer) -> NicRange {
    let nic = registrar(|piece| {
        let (file, _) = piece.dma_buf_over_pcie()?;
        Ok(Registration::new(piece.address(), 1, 2, file))
    });
    let range = buffer.register(.., nic).unwrap();
    drop(range.lease(..8).unwrap());
    gpu.trim();
    range
}

/// Flushes, and returns how many pins over PCIe and how many engine reads that took.
fn flush(range: &NicRange) -> (u64, u64) {
    let pins = count(PCIE_PINS);
    let reads = count(ENGINE_READS);
    range.flush().unwrap();
    (count(PCIE_PINS) - pins, count(ENGINE_READS) - reads)
}

#[test]
fn each_flush_reads_over_pcie_through_a_slot_within_the_budget() {
    on_grace(Setup::Gdrapi26, |gpu, buffer| {
        let range = written_over_pcie(gpu, buffer);
        assert_eq!(flush(&range), (1, 0));
        let before = gpu.stats();
        assert_eq!(flush(&range), (0, 0));
        assert_eq!((before.mapped, gpu.stats().hits), (PAGE, before.hits + 1));
        gpu.trim();
        assert_eq!((count("pins"), flush(&range)), (0, (1, 0)));
    });
}

#[test]
fn the_flush_has_room_beside_all_the_leases_that_a_nic_can_hold() {
    on_grace(Setup::Gdrapi26, |gpu, buffer| {
        let range = written_over_pcie(gpu, buffer);
        let _held: Vec<_> = (0..)
            .map_while(|page| range.try_lease(page * PAGE..(page + 1) * PAGE).ok())
            .collect();
        assert_eq!(flush(&range), (1, 0));
    });
}

#[test]
fn a_range_with_the_default_mapping_pays_for_no_flush() {
    on_grace(Setup::Gdrapi26, |gpu, buffer| {
        let _other = written_over_pcie(gpu, buffer);
        let range = buffer.register(.., sound_nic()).unwrap();
        drop(range.lease(..8).unwrap());
        assert_eq!(flush(&range), (0, 0));
        assert_eq!(count("calls.cuFlushGPUDirectRDMAWrites"), 0);
    });
}

fn assert_refused(range: &NicRange) {
    let error = range.flush().unwrap_err().to_string();
    assert!(error.contains("install gdrcopy 2.5"), "{error}");
}

#[test]
fn without_pin_flags_the_flush_is_refused() {
    for setup in [Setup::CudaOnly, Setup::Gdrapi23, Setup::Driver(580)] {
        on_grace(setup, |gpu, buffer| {
            assert_refused(&written_over_pcie(gpu, buffer));
        });
    }
}

#[test]
fn a_gdrdrv_that_rejects_the_flag_is_asked_once() {
    on_grace(Setup::Gdrapi26, |gpu, buffer| {
        let range = written_over_pcie(gpu, buffer);
        doubles::fail("gdr_pin_buffer_v2", 1, libc::EINVAL.into());
        assert_refused(&range);
        let pins = count(PCIE_PINS);
        assert_refused(&range);
        assert_eq!(count(PCIE_PINS), pins);
    });
}
