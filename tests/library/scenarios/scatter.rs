//! Scattered copies through CUDA, and beside a program's own kernels.

use gdr_window::{
    Buffer, Gpu, KIB, MIB, Route,
    strided::{self, Array, Layout},
};

use super::queued_work::{LongKernel, NON_BLOCKING, while_capturing};
use crate::{
    scatter::{
        strides,
        tables::{self, LEN, round_trip, shuffled},
    },
    scenarios::on_gpu,
    support::{
        cuda::{self, Kind, Plain, Segments, address},
        doubles,
        kit::{eventually, pattern, read, refused},
    },
};

/// Copies enough small rows that loading the kernel is worthwhile, and says whether it ran.
pub fn uses_kernel(gpu: &Gpu, buffer: &Buffer) -> bool {
    let before = gpu.stats().kernel_bytes;
    round_trip(buffer, &mut vec![0; 1 << 20], &shuffled(16_384, 64));
    gpu.stats().kernel_bytes > before
}

pub fn random_tables_and_strides_match_the_model_on_every_kind_of_memory() {
    let cases = if doubles::are_in_use() { 3 } else { 40 };
    on_gpu(|gpu| {
        gpu.load_kernel().unwrap();
        let by_engine = Gpu::builder()
            .route(Route::Engine)
            .threads(2)
            .open()
            .unwrap();
        let mut locked = gpu.alloc_host(LEN as usize).unwrap();
        for (seed, kind) in (0..).zip(Kind::ALL) {
            let memory = kind.alloc(LEN);
            for (seed, gpu) in [(2 * seed, gpu), (2 * seed + 1, &by_engine)] {
                let buffer = memory.adopt(gpu);
                tables::check_random(&buffer, &mut vec![0; LEN as usize], cases, seed);
                strides::check_random(&buffer, 20_000, 3 * cases, seed);
                tables::check_random(&buffer, &mut locked, cases, 100 + seed);
                // Some of these rows lie in two allocations of the GPU's memory.
                round_trip(&buffer, &mut locked, &shuffled(32, 47 * KIB));
            }
            assert!(uses_kernel(gpu, &memory.adopt(gpu)), "{kind:?}");
        }
    });
}

pub fn large_strided_arrays_match_the_model_with_the_kernel_and_without() {
    on_gpu(|gpu| {
        let memory = Kind::Private.alloc(8 * MIB);
        let by_engine = Gpu::builder().route(Route::Engine).open().unwrap();
        strides::check_large(&memory.adopt(&by_engine));
        assert_eq!(gpu.stats().kernel_bytes, 0);
        strides::check_large(&memory.adopt(gpu));
        assert!(gpu.stats().kernel_bytes > 0);
    });
}

/// The kernel's fault would end the context.
pub fn a_write_to_read_only_memory_is_refused_and_the_context_goes_on() {
    on_gpu(|gpu| {
        gpu.load_kernel().unwrap();
        let segments = Segments::new(2);
        let buffer = cuda::adopt(gpu, segments.start, 4 * MIB).unwrap();
        segments.set_writable(1, false);
        let rows = shuffled(8192, 256);
        let mut host = vec![0; 2 << 20];
        refused(buffer.write_rows(&host, &rows), &["INVALID_VALUE"]);
        let dense = Layout::row_major(4, &[MIB / 2]);
        let sparse = Layout {
            strides: vec![8],
            ..dense.clone()
        };
        let pair = (Array::device(&buffer, sparse), Array::host(&host, dense));
        refused(strided::copy([pair]), &["INVALID_VALUE"]);

        let before = gpu.stats().kernel_bytes;
        buffer.read_rows(&mut host, &rows).unwrap();
        assert!(gpu.stats().kernel_bytes > before);
        assert!(uses_kernel(
            gpu,
            &cuda::adopt(gpu, segments.start, 2 * MIB).unwrap()
        ));
    });
}

/// Loading would wait for the long kernel, which ends only after the batch.
pub fn the_kernel_is_loaded_only_once_the_gpu_is_idle() {
    on_gpu(|gpu| {
        let buffer = gpu.alloc(2 * MIB).unwrap();
        let kernel = LongKernel::launch();
        assert!(!uses_kernel(gpu, &buffer));
        drop(kernel);
        cuda::call("cuCtxSynchronize", &[]);
        eventually("the kernel was loaded", || uses_kernel(gpu, &buffer));
    });
}

pub fn a_gpu_that_opens_first_has_its_kernel_beside_one_that_never_ends() {
    let gpu = Gpu::builder().open().unwrap();
    let _context = cuda::Context::of(0);
    let buffer = gpu.alloc(2 * MIB).unwrap();
    let kernel = BusyGpu::launch(1);
    assert!(uses_kernel(&gpu, &buffer));
    drop(kernel);
}

/// Only the open that creates the context knows that nothing runs there.
pub fn a_later_open_loads_nothing() {
    let first = Gpu::builder().route(Route::Engine).open().unwrap();
    let _context = cuda::Context::of(0);
    let kernel = BusyGpu::launch(1);
    let gpu = Gpu::builder().open().unwrap();
    assert!(!uses_kernel(&gpu, &gpu.alloc(2 * MIB).unwrap()));
    drop((kernel, gpu, first));
}

pub fn no_batch_disturbs_a_capture() {
    on_gpu(|gpu| {
        let buffer = gpu.alloc(2 * MIB).unwrap();
        while_capturing(NON_BLOCKING, 0, |_| assert!(!uses_kernel(gpu, &buffer)));
        gpu.load_kernel().unwrap();
        while_capturing(NON_BLOCKING, 0, |_| assert!(uses_kernel(gpu, &buffer)));
    });
}

/// A kernel that spins until it is dropped. A copy to its flag ends it, as a program's would.
pub struct BusyGpu {
    flag: Option<Plain>,
    streams: [u64; 2],
}

impl BusyGpu {
    /// More blocks than any GPU can run at once.
    const FULL: u32 = 1000;

    /// Launches blocks of 1,024 threads, and returns once they run.
    fn launch(blocks: u32) -> Self {
        let streams = [(); 2].map(|()| cuda::get("cuStreamCreate", &[NON_BLOCKING]));
        if doubles::are_in_use() {
            doubles::set(
                "room_for_blocks",
                if blocks == Self::FULL { 0 } else { 100 },
            );
            doubles::set("kernel_spinning", 1);
            return Self {
                flag: None,
                streams,
            };
        }
        let ptx = c".version 6.0\n.target sm_60\n.address_size 64\n
            .visible .entry spin(.param .u64 p_flag) {
                .reg .u64 %flag; .reg .u32 %word; .reg .pred %spins;
                ld.param.u64 %flag, [p_flag];
                mov.u32 %word, %tid.x; setp.ne.u32 %spins, %word, 0; @%spins bra END;
                st.volatile.global.u32 [%flag+4], 1;
            POLL:
                ld.volatile.global.u32 %word, [%flag]; setp.eq.u32 %spins, %word, 0; @%spins bra POLL;
            END:
                bar.sync 0; ret;
            }";
        let module = cuda::get("cuModuleLoadData", &[address(ptx)]);
        let spin = cuda::get("cuModuleGetFunction", &[module, address(c"spin")]);
        let flag = Plain::new(8);
        cuda::upload(flag.0, &[0; 8]);
        cuda::call("cuCtxSynchronize", &[]);
        cuda::launch_blocks(spin, [blocks, 1024], streams[0], &[flag.0]);
        eventually("the kernel started", || cuda::download(flag.0, 8)[4] == 1);
        Self {
            flag: Some(flag),
            streams,
        }
    }
}

impl Drop for BusyGpu {
    fn drop(&mut self) {
        match &self.flag {
            Some(flag) => cuda::call(
                "cuMemcpyHtoDAsync_v2",
                &[flag.0, address(&1_u32), 4, self.streams[1]],
            ),
            None => doubles::set("kernel_spinning", 0),
        }
        cuda::call("cuCtxSynchronize", &[]);
        for stream in self.streams {
            cuda::call("cuStreamDestroy_v2", &[stream]);
        }
    }
}

/// Withdraws launches by copying while `fill` keeps the GPU full, and checks what they then touch.
pub fn withdraw_launches<T>(is_read: bool, fill: impl FnOnce() -> T) {
    on_gpu(|gpu| {
        let [buffer, freed] = [(); 2].map(|()| gpu.alloc(8 * MIB).unwrap());
        gpu.load_kernel().unwrap();
        assert!(uses_kernel(gpu, &buffer));
        let by_kernel = gpu.stats().kernel_bytes;
        let rows = shuffled(16_384, 256);
        let mut host = pattern(1, 4 * MIB);

        let full = fill();
        if is_read {
            freed.read_rows(&mut host, &rows).unwrap();
        } else {
            buffer.write_rows(&host, &rows).unwrap();
        }
        round_trip(&buffer, &mut host, &rows);
        assert_eq!(gpu.stats().kernel_bytes, by_kernel);
        // With no kernel to be had, resident slots are the fastest way for these.
        let resident = buffer.lease(..MIB).unwrap();
        let by_engine = gpu.stats().engine_bytes;
        buffer.write_rows(&host, &shuffled(2048, 256)).unwrap();
        assert_eq!(gpu.stats().engine_bytes, by_engine);
        drop(resident);
        // A late read would fault on the freed memory. A late write would undo these bytes, or
        // follow a table that they have overwritten in the staging buffers.
        drop(freed);
        let newer = pattern(2, 8 * MIB);
        buffer.write_via(Route::Engine, 0, &newer).unwrap();
        drop(full);

        cuda::call("cuCtxSynchronize", &[]);
        assert!(read(&buffer, Route::Engine, 0, 8 * MIB) == newer);
        assert!(uses_kernel(gpu, &buffer), "the kernel was not used again");
    });
}

pub fn a_batch_finishes_on_a_full_gpu_and_its_withdrawn_launches_touch_nothing() {
    for is_read in [false, true] {
        withdraw_launches(is_read, || BusyGpu::launch(BusyGpu::FULL));
    }
}
