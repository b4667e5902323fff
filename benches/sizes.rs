//! Copies of 1 to 32 MiB by the default route, against `cuMemcpy` from the same pageable memory.
//!
//! It needs a real GPU: `GDR_WINDOW_DEVICE=0 cargo bench --bench sizes`.

mod common;
#[path = "../tests/support/cuda.rs"]
mod cuda;

use std::{thread, time::Duration};

use common::{Result, ratio, seconds};
use cuda::{Context, address, call};
use gdr_window::{Buffer, GIB, MIB};

/// Several times any CPU cache. Each copy has a new offset in this much host memory, and in the
/// buffer.
const SIZE: u64 = GIB;
/// How many copies one sample times.
const COPIES: u64 = 8;
/// Long enough for the workers to fall asleep.
const PAUSE: Duration = Duration::from_millis(2);

/// Copies by the library or by `cuMemcpy`, and returns once the bytes have arrived.
fn copy(buffer: &Buffer, is_ours: bool, is_read: bool, offset: u64, host: &mut [u8]) -> Result {
    let device = buffer.device_ptr() + offset;
    let len = host.len() as u64;
    match (is_ours, is_read) {
        (true, true) => buffer.read_at(offset, host)?,
        (true, false) => buffer
            .write_at(offset, host)
            .and_then(|()| buffer.flush())?,
        (false, true) => call(
            "cuMemcpyDtoH_v2",
            &[address(host.as_mut_ptr()), device, len],
        ),
        (false, false) => {
            cuda::upload(device, host);
            call("cuStreamSynchronize", &[0]);
        }
    }
    Ok(())
}

/// Checks that new bytes of this length arrive, and come back.
fn check(buffer: &Buffer, host: &mut [u8]) -> Result {
    host.iter_mut().for_each(|byte| *byte = !*byte);
    copy(buffer, true, false, 0, host)?;
    let mut back = vec![0; host.len()];
    copy(buffer, true, true, 0, &mut back)?;
    let is_right = back == host && cuda::download(buffer.device_ptr(), host.len() as u64) == host;
    if is_right {
        Ok(())
    } else {
        Err("a copy gave wrong bytes".into())
    }
}

fn main() -> Result {
    if !common::has_gpu_0() {
        return Ok(());
    }
    let _context = Context::of(0);
    // No page is mapped for being used again, so each copy is as cold as in a much larger buffer.
    let gpu = common::builder()
        .budget(220 * MIB)
        .map_after(u32::MAX)
        .open()?;
    let buffer = gpu.alloc(SIZE)?;
    let mut turn = 0;
    let mut host = Vec::from_iter((0..SIZE).map(|at| (at % 251) as u8));
    cuda::upload(buffer.device_ptr(), &host);
    println!(
        "{}: the speed of the default route / that of cuMemcpy",
        gpu.name()
    );
    for (pace, pause) in [("back to back", Duration::ZERO), ("2 ms apart", PAUSE)] {
        for len in [1, 2, 4, 8, 16, 32].map(|mib| mib * MIB) {
            print!("  {pace}, {:2} MiB", len / MIB);
            for (verb, is_read) in [("write", false), ("read", true)] {
                let [ratio, ours, theirs] = ratio(|is_ours| {
                    let mut timed_copy = |_| {
                        turn += 1;
                        let offset = turn % (SIZE / len) * len;
                        let host = &mut host[offset as usize..][..len as usize];
                        thread::sleep(pause);
                        seconds(|| copy(&buffer, is_ours, is_read, offset, host))
                    };
                    timed_copy(0)?;
                    Ok((COPIES * len) as f64
                        / (0..COPIES).map(timed_copy).sum::<Result<f64>>()?
                        / 1e9)
                })?;
                print!("; {verb} {ratio:.2} ({ours:.1} and {theirs:.1} GB/s)");
            }
            println!();
            check(&buffer, &mut host[..len as usize])?;
        }
    }
    Ok(())
}
