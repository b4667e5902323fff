//! Work that is still queued, and graph captures.

use std::{io::Read, thread, time::Duration};

use gdr_window::{Error, Gpu, MIB, Route, Stream, pool};

use crate::{
    scenarios::on_gpu,
    support::{
        cuda::{self, Context, Kind, address, download},
        doubles,
        kit::{eventually, refused, round_trip},
    },
};

pub const NON_BLOCKING: u64 = 1;
/// The capture modes: global, thread-local and relaxed.
const MODES: [u64; 3] = [0, 1, 2];

/// Holds up the default stream until it is dropped, as a long kernel would.
pub struct LongKernel {
    /// The page-locked word that a real GPU waits for.
    flag: Option<u64>,
}

impl LongKernel {
    pub fn launch() -> Self {
        if doubles::are_in_use() {
            doubles::set("kernel_spinning", 1);
            return Self { flag: None };
        }
        const EQUAL: u64 = 1;
        let flag = cuda::get("cuMemHostAlloc", &[4, 0]);
        // SAFETY: the word has just been allocated, and is never freed.
        unsafe { (flag as *mut u32).write_volatile(0) };
        cuda::call("cuStreamWaitValue32_v2", &[0, flag, 1, EQUAL]);
        Self { flag: Some(flag) }
    }
}

impl Drop for LongKernel {
    fn drop(&mut self) {
        match self.flag {
            // SAFETY: the word is never freed.
            Some(flag) => unsafe { (flag as *mut u32).write_volatile(1) },
            None => doubles::set("kernel_spinning", 0),
        }
    }
}

/// Runs `body` while this thread captures a new stream, and checks that the capture succeeds.
pub fn while_capturing(stream_flags: u64, mode: u64, body: impl FnOnce(Stream)) {
    let stream = cuda::get("cuStreamCreate", &[stream_flags]);
    cuda::call("cuStreamBeginCapture_v2", &[stream, mode]);
    // SAFETY: the stream is destroyed after its last use.
    body(unsafe { Stream::from_raw(stream as *mut _) });
    let mut graph = 0_u64;
    cuda::call("cuStreamEndCapture", &[stream, address(&raw mut graph)]);
    cuda::call("cuStreamDestroy_v2", &[stream]);
}

fn on_another_thread(body: impl FnOnce() + Send) {
    thread::scope(|scope| _ = scope.spawn(body));
}

/// Queues a copy on the default stream.
fn queue_copy(to: u64, from: u64, len: u64) {
    cuda::call("cuMemcpyDtoDAsync_v2", &[to, from, len, 0]);
}

pub fn a_dropped_buffer_outlasts_the_kernels_that_got_its_address() {
    on_gpu(|gpu| {
        let [used, unused, result] = [(); 3].map(|()| gpu.alloc(2 * MIB).unwrap());
        used.fill(.., 7).unwrap();
        let kernel = LongKernel::launch();
        queue_copy(result.device_ptr(), used.device_ptr(), 2 * MIB);
        drop((used, unused));
        assert_eq!(
            (gpu.stats().allocated, gpu.stats().pending_free),
            (4 * MIB, 2 * MIB)
        );

        // Nothing waits for that memory, and an explicit call need not either.
        let explicit = gpu.alloc(2 * MIB).unwrap();
        round_trip(&explicit, Route::Engine, 0, MIB);
        _ = explicit.device_ptr();
        assert!(matches!(
            explicit.clone().free_now(),
            Err(Error::InUse { count: 1, .. })
        ));
        explicit.free_now().unwrap();
        assert_eq!(gpu.stats().allocated, 4 * MIB);

        drop(kernel);
        eventually("the memory was freed", || gpu.stats().pending_free == 0);
        assert!(
            download(result.device_ptr(), 2 * MIB)
                .iter()
                .all(|&byte| byte == 7)
        );
    });
}

pub fn a_dropped_piece_is_not_reused_while_kernels_have_its_address() {
    let _context = Context::of(0);
    let gpu = Gpu::builder()
        .timeout(Duration::from_millis(50))
        .open()
        .unwrap();
    let pool = gpu.pool().cap(1536).build().unwrap();
    let [used, result] = [(); 2].map(|()| pool.alloc(512).unwrap());
    used.write_at(0, &[7; 512]).unwrap();
    let kernel = LongKernel::launch();
    queue_copy(result.device_ptr(), used.device_ptr(), 512);
    used.free().unwrap();
    for _ in 0..2 {
        let next = pool.alloc(512).unwrap();
        _ = next.device_ptr();
        assert!(matches!(pool.alloc(512), Err(pool::Error::Full { .. })));
        next.free_now().unwrap();
    }
    drop(kernel);
    eventually("the piece was freed", || pool.usage().used == 512);
    assert_eq!(download(result.device_ptr(), 512), [7; 512]);
    result.free_now().unwrap();
    eventually("no memory waits", || gpu.stats().pending_free == 0);
}

pub fn a_stream_s_work_is_awaited_for_a_bounded_time() {
    on_gpu(|gpu| {
        let buffer = gpu.alloc(MIB).unwrap();
        assert!(buffer.work_on(Stream::DEFAULT).unwrap().is_none());
        let kernel = LongKernel::launch();
        let mut work = buffer.work_on(Stream::DEFAULT).unwrap().unwrap();
        assert!(!work.wait(Duration::from_millis(20)).unwrap());
        drop(kernel);
        assert!(work.wait(Duration::MAX).unwrap());
    });
}

pub fn a_cursor_sees_what_a_kernel_wrote_between_two_reads() {
    on_gpu(|gpu| {
        let buffer = gpu.alloc(MIB).unwrap();
        buffer.fill(.., 1).unwrap();
        let mut cursor = buffer.cursor();
        let mut out = [0; 8];
        (0..4).for_each(|_| cursor.read_exact(&mut out).unwrap());
        cuda::call("cuMemsetD8Async", &[buffer.device_ptr(), 2, MIB, 0]);
        cuda::call("cuStreamSynchronize", &[0]);
        cursor.read_exact(&mut out).unwrap();
        assert_eq!(out, [2; 8]);
    });
}

pub fn no_opening_adoption_copy_or_lease_disturbs_a_capture() {
    let _context = Context::of(0);
    let memory = Kind::ALL.map(|kind| kind.alloc(8 * MIB));
    let ranges = memory.each_ref().map(|memory| (memory.start, memory.len));
    let work = || {
        let gpu = Gpu::builder().open().unwrap();
        let adopted = ranges.map(|(start, len)| cuda::adopt(&gpu, start, len).unwrap());
        for buffer in adopted.iter().chain([&gpu.alloc(8 * MIB).unwrap()]) {
            for len in [8, 2 * MIB, 8 * MIB] {
                round_trip(buffer, Route::Engine, 0, len);
            }
            buffer
                .lease(..8)
                .and_then(|lease| lease.publish_u32(0, 1))
                .unwrap();
        }
        // A copy this long has every worker thread call the driver.
        round_trip(&gpu.alloc(60 * MIB).unwrap(), Route::Engine, 0, 60 * MIB);
        drop(adopted);
        gpu.close().unwrap();
    };
    for mode in MODES {
        while_capturing(NON_BLOCKING, mode, |_| {
            on_another_thread(work);
            work();
        });
    }
}

pub fn a_stream_that_is_capturing_is_refused_and_its_capture_goes_on() {
    on_gpu(|gpu| {
        let buffer = gpu.alloc(MIB).unwrap();
        let assert_refused = |stream: Stream| {
            refused(buffer.wait_for(stream), &["capture"]);
            refused(buffer.work_on(stream), &["capture"]);
            refused(
                buffer.swap_out(0, gpu.alloc_host(8).unwrap(), stream),
                &["capture"],
            );
        };
        while_capturing(NON_BLOCKING, MODES[0], assert_refused);
        // The default stream synchronises with this one.
        while_capturing(0, MODES[0], |_| assert_refused(Stream::DEFAULT));
    });
}

pub fn a_drop_disturbs_no_capture_and_its_memory_is_freed_afterwards() {
    on_gpu(|gpu| {
        let drop_one = || _ = gpu.alloc(2 * MIB).unwrap().device_ptr();
        for (round, mode) in (1..).zip(MODES) {
            while_capturing(NON_BLOCKING, mode, |_| {
                drop_one();
                on_another_thread(drop_one);
                thread::sleep(Duration::from_millis(200));
                assert_eq!(gpu.stats().pending_free, round * 4 * MIB);
            });
        }
        eventually("the memory was freed", || gpu.stats().allocated == 0);
    });
}

#[cfg(feature = "cudarc")]
pub fn an_adopted_slice_outlasts_the_kernels_that_got_its_address() {
    use gdr_window::cudarc::driver::CudaContext;

    on_gpu(|gpu| {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let buffer = gpu.adopt(stream.clone_htod(&[7_u8; 512]).unwrap()).unwrap();
        let result = gpu.alloc(512).unwrap();
        let kernel = LongKernel::launch();
        let pointer = buffer.device_ptr();
        queue_copy(result.device_ptr(), pointer, 512);
        drop(buffer);
        let is_allocated = || cuda::adopt(gpu, pointer, 512).is_ok();
        assert!(is_allocated());
        drop(kernel);
        eventually("the slice was freed", || {
            std::sync::Arc::strong_count(&stream) == 1
        });
        assert_eq!(download(result.device_ptr(), 512), [7; 512]);
    });
}
