//! x86-64: non-temporal stores and loads in three widths.

use std::arch::{
    asm,
    x86_64::{self, _MM_HINT_T1, _mm_prefetch},
};

use super::{LINE, PAGE, Routine};

/// How far ahead a write fetches its source. The hardware prefetcher stops at each page's end,
/// which leaves a core waiting. Walking several pages side by side is no faster than this on a
/// Xeon, and less than half as fast on an EPYC.
const AHEAD: usize = 4 * PAGE;

/// Defines a [`Routine`] from the instructions that move one line from `{src}` to `{dst}`.
macro_rules! routine {
    ($feature:tt, $class:ident, write [$($write:literal),+], read [$($read:literal),+], end $end:literal) => {{
        #[target_feature(enable = $feature)]
        unsafe fn write(dst: *mut u8, src: *const u8, len: usize) {
            for at in (0..len).step_by(LINE) {
                if at + AHEAD < len {
                    #[allow(unused_unsafe, reason = "it is a safe function from Rust 1.93")]
                    // SAFETY: a prefetch of any address cannot fault.
                    unsafe { _mm_prefetch::<_MM_HINT_T1>(src.wrapping_add(at + AHEAD).cast()) };
                }
                // SAFETY: `at` is a line's offset below `len`, so by the contract of `Lines` both
                // lines are in range and the destination is aligned.
                unsafe {
                    asm!($($write),+, dst = in(reg) dst.add(at), src = in(reg) src.add(at),
                        v = out($class) _, options(nostack, preserves_flags))
                }
            }
            // SAFETY: only vector registers change, and they are declared clobbered.
            unsafe { asm!($end, clobber_abi("C"), options(nostack, nomem, preserves_flags)) }
        }

        #[target_feature(enable = $feature)]
        unsafe fn read(dst: *mut u8, src: *const u8, len: usize) {
            for at in (0..len).step_by(LINE) {
                // SAFETY: as in `write`, with the source aligned.
                unsafe {
                    asm!($($read),+, dst = in(reg) dst.add(at), src = in(reg) src.add(at),
                        v = out($class) _, options(nostack, preserves_flags))
                }
            }
            // SAFETY: as in `write`.
            unsafe { asm!($end, clobber_abi("C"), options(nostack, nomem, preserves_flags)) }
        }

        Routine { name: $feature, supported: || is_x86_feature_detected!($feature), write, read }
    }};
}

pub(super) static ROUTINES: [Routine; 3] = [
    routine!("avx512f", zmm_reg,
        write ["vmovdqu64 {v}, [{src}]", "vmovntdq [{dst}], {v}"],
        read ["vmovntdqa {v}, [{src}]", "vmovdqu64 [{dst}], {v}"],
        end "vzeroupper"),
    routine!("avx2", ymm_reg,
        write [
            "vmovdqu {v}, [{src}]", "vmovntdq [{dst}], {v}",
            "vmovdqu {v}, [{src} + 32]", "vmovntdq [{dst} + 32], {v}"
        ],
        read [
            "vmovntdqa {v}, [{src}]", "vmovdqu [{dst}], {v}",
            "vmovntdqa {v}, [{src} + 32]", "vmovdqu [{dst} + 32], {v}"
        ],
        end "vzeroupper"),
    routine!("sse4.1", xmm_reg,
        write [
            "movdqu {v}, [{src}]", "movntdq [{dst}], {v}",
            "movdqu {v}, [{src} + 16]", "movntdq [{dst} + 16], {v}",
            "movdqu {v}, [{src} + 32]", "movntdq [{dst} + 32], {v}",
            "movdqu {v}, [{src} + 48]", "movntdq [{dst} + 48], {v}"
        ],
        read [
            "movntdqa {v}, [{src}]", "movdqu [{dst}], {v}",
            "movntdqa {v}, [{src} + 16]", "movdqu [{dst} + 16], {v}",
            "movntdqa {v}, [{src} + 32]", "movdqu [{dst} + 32], {v}",
            "movntdqa {v}, [{src} + 48]", "movdqu [{dst} + 48], {v}"
        ],
        end ""),
];

/// # Safety
///
/// `to` must be aligned to `width` (1, 2, 4 or 8) and writable for that many bytes.
#[inline]
pub(super) unsafe fn store(to: *mut u8, width: usize, value: u64) {
    // SAFETY: the caller's promise.
    unsafe {
        match width {
            8 => asm!("mov [{}], {}", in(reg) to, in(reg) value, options(nostack, preserves_flags)),
            4 => {
                asm!("mov [{}], {:e}", in(reg) to, in(reg) value, options(nostack, preserves_flags))
            }
            2 => {
                asm!("mov [{}], {:x}", in(reg) to, in(reg) value, options(nostack, preserves_flags))
            }
            _ => {
                asm!("mov [{}], {:l}", in(reg) to, in(reg) value, options(nostack, preserves_flags))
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
                asm!("mov {}, [{}]", out(reg) value, in(reg) from, options(nostack, preserves_flags))
            }
            4 => {
                asm!("mov {:e}, [{}]", out(reg) value, in(reg) from, options(nostack, preserves_flags))
            }
            2 => {
                asm!("movzx {}, word ptr [{}]", out(reg) value, in(reg) from, options(nostack, preserves_flags))
            }
            _ => {
                asm!("movzx {}, byte ptr [{}]", out(reg) value, in(reg) from, options(nostack, preserves_flags))
            }
        }
    }
    value
}

/// Sends this thread's combined stores on their way before any later store.
#[inline]
pub(crate) fn store_fence() {
    // SAFETY: a fence has no preconditions.
    unsafe { asm!("sfence", options(nostack, preserves_flags)) }
}

/// Completes this thread's loads before anything later.
#[inline]
pub(super) fn load_fence() {
    // SAFETY: a fence has no preconditions.
    unsafe { asm!("lfence", options(nostack, preserves_flags)) }
}

/// Orders all earlier accesses before all later ones, non-temporal loads included.
#[inline]
pub(crate) fn full_fence() {
    // SAFETY: a fence has no preconditions.
    unsafe { asm!("mfence", options(nostack, preserves_flags)) }
}

/// Asks for the lines that a copy with ordinary stores will soon need.
#[inline]
pub(super) fn prefetch_ahead(dst: *const u8, src: *const u8) {
    // SAFETY: a prefetch of any address changes no byte and cannot fault.
    unsafe {
        asm!("prefetcht1 [{src} + 8192]", "prefetchw [{dst} + 2048]",
            src = in(reg) src, dst = in(reg) dst, options(nostack, readonly, preserves_flags))
    }
}

/// Returns the elements of `a` and `b` in turns. Each has `WIDTH` bytes: 1, 2, 4 or else 8.
#[inline(always)]
pub(super) fn interleave<const WIDTH: usize>(a: [u8; 16], b: [u8; 16]) -> [[u8; 16]; 2] {
    macro_rules! by {
        ($low:ident, $high:ident) => {{
            let [a, b] = bytemuck::cast([a, b]);
            // SAFETY: every x86-64 CPU has these instructions.
            bytemuck::cast(unsafe { [x86_64::$low(a, b), x86_64::$high(a, b)] })
        }};
    }
    match WIDTH {
        1 => by!(_mm_unpacklo_epi8, _mm_unpackhi_epi8),
        2 => by!(_mm_unpacklo_epi16, _mm_unpackhi_epi16),
        4 => by!(_mm_unpacklo_epi32, _mm_unpackhi_epi32),
        _ => by!(_mm_unpacklo_epi64, _mm_unpackhi_epi64),
    }
}
