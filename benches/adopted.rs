//! Sliding over each kind of adopted memory, against memory from `Gpu::alloc` in the same run.
//!
//! It needs a real GPU with 34 GiB free: `GDR_WINDOW_DEVICE=0 cargo bench --bench adopted`.

mod common;
#[path = "../tests/support/cuda.rs"]
mod cuda;

use common::{Result, ratio, seconds};
use cuda::{Context, Kind};
use gdr_window::{Buffer, GIB, Gpu, MIB, Route};

const SIZE: u64 = 16 * GIB;
/// Several times any CPU cache. It is written over and over along the buffer.
const HOST: u64 = 2 * GIB;

/// GB/s of writing all of a buffer through the window, or of reading its start. Nothing is mapped
/// at first.
fn rate(gpu: &Gpu, buffer: &Buffer, host: &mut [u8], is_read: bool) -> Result<f64> {
    gpu.trim();
    let time = seconds(|| {
        if is_read {
            return Ok(buffer.read_at(0, host)?);
        }
        (0..SIZE)
            .step_by(host.len())
            .try_for_each(|offset| buffer.write_at(offset, host))?;
        Ok(buffer.flush()?)
    })?;
    Ok(if is_read { HOST } else { SIZE } as f64 / time / 1e9)
}

fn main() -> Result {
    if !common::has_gpu_0() {
        return Ok(());
    }
    let _context = Context::of(0);
    if cuda::free_memory() < 2 * (SIZE + GIB) {
        return Err("the GPU has less than 34 GiB free".into());
    }
    let gpu = common::builder()
        .budget(220 * MIB)
        .route(Route::Window)
        .open()?;
    let ours = gpu.alloc(SIZE)?;
    let mut host = Vec::from_iter((0..HOST).map(|at| (at % 251) as u8));
    println!(
        "{}: 16 GiB through 220 MiB, adopted / from Gpu::alloc",
        gpu.name()
    );
    for kind in Kind::ALL {
        let small = kind.alloc(MIB);
        let memory = kind.alloc(SIZE);
        let first_slot =
            |buffer: &Buffer| seconds(|| Ok(buffer.write_at(0, &[0])?)).map(|time| time * 1e6);
        let adopted = memory.adopt(&gpu);
        let times = [
            first_slot(&small.adopt(&gpu))?,
            first_slot(&small.adopt(&gpu))?,
            first_slot(&adopted)?,
        ];
        println!(
            "  {kind:?}, microseconds to the first slot: {:.0} for the first buffer, then {:.0} for 1 MiB and {:.0} for 16 GiB",
            times[0], times[1], times[2]
        );
        for (verb, is_read) in [("write", false), ("read", true)] {
            let [ratio, theirs, base] = ratio(|is_adopted| {
                rate(
                    &gpu,
                    if is_adopted { &adopted } else { &ours },
                    &mut host,
                    is_read,
                )
            })?;
            println!("  {kind:?}, {verb}: {ratio:.3} ({theirs:.1} and {base:.1} GB/s)");
        }
        let is_right = |offset: u64| {
            let expected = (offset % HOST..).map(|at| (at % 251) as u8);
            cuda::download(memory.start + offset, 4096)
                .into_iter()
                .zip(expected)
                .all(|(byte, wanted)| byte == wanted)
        };
        if !(0..SIZE).step_by(MIB as usize).all(is_right)
            || !(0..)
                .zip(&host)
                .all(|(at, &byte): (u64, _)| byte == (at % 251) as u8)
        {
            return Err(format!("{kind:?} memory has wrong bytes").into());
        }
    }
    Ok(())
}
