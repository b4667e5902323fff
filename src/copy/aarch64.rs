//! 64-bit Arm: aligned pairs only, since the driver may map BAR1 as device memory.

use std::arch::{aarch64, asm};

use super::Routine;

unsafe fn write(dst: *mut u8, src: *const u8, len: usize) {
    for at in (0..len).step_by(32) {
        // SAFETY: by the contract of `Lines` both sides are in range and the destination is
        // aligned. The source is ordinary memory, which allows unaligned loads.
        unsafe {
            asm!("ldp {a:q}, {b:q}, [{src}]", "stnp {a:q}, {b:q}, [{dst}]",
                dst = in(reg) dst.add(at), src = in(reg) src.add(at),
                a = out(vreg) _, b = out(vreg) _, options(nostack, preserves_flags));
        }
    }
}

unsafe fn read(dst: *mut u8, src: *const u8, len: usize) {
    for at in (0..len).step_by(32) {
        // SAFETY: as in `write`, with the source aligned.
        unsafe {
            asm!("ldnp {a:q}, {b:q}, [{src}]", "stp {a:q}, {b:q}, [{dst}]",
                dst = in(reg) dst.add(at), src = in(reg) src.add(at),
                a = out(vreg) _, b = out(vreg) _, options(nostack, preserves_flags));
        }
    }
}

pub(super) static ROUTINES: [Routine; 1] = [Routine {
    name: "neon",
    supported: || true,
    write,
    read,
}];

/// # Safety
///
/// `to` must be aligned to `width` (1, 2, 4 or 8) and writable for that many bytes.
#[inline]
pub(super) unsafe fn store(to: *mut u8, width: usize, value: u64) {
    // SAFETY: the caller's promise.
    unsafe {
        match width {
            8 => asm!("str {}, [{}]", in(reg) value, in(reg) to, options(nostack, preserves_flags)),
            4 => {
                asm!("str {:w}, [{}]", in(reg) value, in(reg) to, options(nostack, preserves_flags))
            }
            2 => {
                asm!("strh {:w}, [{}]", in(reg) value, in(reg) to, options(nostack, preserves_flags))
            }
            _ => {
                asm!("strb {:w}, [{}]", in(reg) value, in(reg) to, options(nostack, preserves_flags))
            }
        }
    }
}

/// # Safety
///
/// `from` must be aligned to `width` (1, 2, 4 or 8) and readable for that many bytes.
#[inline]
pub(super) unsafe fn load(from: *const u8, width: usize) -> u64 {
    let value;
    // SAFETY: the caller's promise.
    unsafe {
        match width {
            8 => {
                asm!("ldr {}, [{}]", out(reg) value, in(reg) from, options(nostack, preserves_flags))
            }
            4 => {
                asm!("ldr {:w}, [{}]", out(reg) value, in(reg) from, options(nostack, preserves_flags))
            }
            2 => {
                asm!("ldrh {:w}, [{}]", out(reg) value, in(reg) from, options(nostack, preserves_flags))
            }
            _ => {
                asm!("ldrb {:w}, [{}]", out(reg) value, in(reg) from, options(nostack, preserves_flags))
            }
        }
    }
    value
}

/// Completes this thread's stores, as seen by the whole system.
#[inline]
pub(crate) fn store_fence() {
    // SAFETY: a barrier has no preconditions.
    unsafe { asm!("dsb st", options(nostack, preserves_flags)) }
}

/// Completes this thread's loads before anything later.
#[inline]
pub(super) fn load_fence() {
    // SAFETY: a barrier has no preconditions.
    unsafe { asm!("dsb ld", options(nostack, preserves_flags)) }
}

/// Orders all earlier accesses before all later ones.
#[inline]
pub(crate) fn full_fence() {
    // SAFETY: a barrier has no preconditions.
    unsafe { asm!("dsb sy", options(nostack, preserves_flags)) }
}

/// No distance has been measured on Arm, so its hardware prefetcher is left to work alone.
#[inline]
pub(super) fn prefetch_ahead(_: *const u8, _: *const u8) {}

/// Returns the elements of `a` and `b` in turns. Each has `WIDTH` bytes: 1, 2, 4 or else 8.
#[inline(always)]
pub(super) fn interleave<const WIDTH: usize>(a: [u8; 16], b: [u8; 16]) -> [[u8; 16]; 2] {
    macro_rules! by {
        ($low:ident, $high:ident) => {{
            let [a, b] = bytemuck::cast([a, b]);
            // SAFETY: every 64-bit Arm CPU has these instructions.
            bytemuck::cast(unsafe { [aarch64::$low(a, b), aarch64::$high(a, b)] })
        }};
    }
    match WIDTH {
        1 => by!(vzip1q_u8, vzip2q_u8),
        2 => by!(vzip1q_u16, vzip2q_u16),
        4 => by!(vzip1q_u32, vzip2q_u32),
        _ => by!(vzip1q_u64, vzip2q_u64),
    }
}
