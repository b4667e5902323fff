//! Faults that people met with gdrcopy and its kin, and that need CUDA to show.

use std::{
    io::{Read, Seek, SeekFrom},
    mem, thread,
};

use gdr_window::{Buffer, Error, GIB, Gpu, KIB, MIB, Route, Stream};
use rustix::process::Resource;

use crate::{
    scenarios::on_gpu,
    support::{
        cuda::{self, Context, GRANULE, Plain, Pooled, Segments, address, adopt, download, upload},
        kit::{Forked, contents, file_of, limit, pattern, read, refused, round_trip},
    },
};

pub fn two_small_allocations_in_one_page() {
    on_gpu(|gpu| {
        let blocks = [(); 4].map(|()| Plain::new(40));
        assert_eq!(blocks[2].0 - blocks[1].0, 512);
        for (first, second) in [(1, 2), (2, 1)] {
            for block in &blocks {
                upload(block.0, &[0xEE; 40]);
            }
            let [one, other] =
                [first, second].map(|index| adopt(gpu, blocks[index].0, 40).unwrap());
            let route = Route::Window;
            one.write_via(route, 0, &[1; 40]).unwrap();
            other.write_via(route, 0, &[2; 40]).unwrap();
            drop(one);
            other.write_via(route, 39, &[3]).unwrap();
            assert_eq!(read(&other, route, 38, 2), [2, 3]);
            assert_eq!(
                [0, first, 3].map(|index| download(blocks[index].0, 40)),
                [[0xEE; 40], [1; 40], [0xEE; 40]]
            );
        }
    });
}

/// Checks that a buffer whose first page was resident, and has been freed, reaches nothing.
pub fn assert_stale(stale: &Buffer, fresh: &Buffer) {
    fresh.fill(..MIB, 9).unwrap();
    for route in [Route::Window, Route::Auto, Route::Engine] {
        assert!(
            matches!(stale.write_via(route, 0, &[1; 8]), Err(Error::Freed { .. })),
            "{route}"
        );
        assert!(
            matches!(
                stale.read_via(route, 0, &mut [0; 8]),
                Err(Error::Freed { .. })
            ),
            "{route}"
        );
    }
    assert!(stale.lease(0..8).is_err() && stale.write_batch(&[(0, &[1])]).is_err());
    assert_eq!(download(fresh.device_ptr(), 8), [9; 8]);
    round_trip(fresh, Route::Window, 0, 100);
}

pub fn plain_memory_freed_and_allocated_again() {
    on_gpu(|gpu| {
        let old = Plain::new(GRANULE);
        let stale = adopt(gpu, old.0, GRANULE).unwrap();
        round_trip(&stale, Route::Window, 0, 100);
        drop(old);
        let new = Plain::new(GRANULE);
        assert_eq!(new.0, stale.device_ptr());
        assert_stale(&stale, &adopt(gpu, new.0, GRANULE).unwrap());
        drop(stale);
    });
}

pub fn a_segment_freed_and_mapped_again() {
    on_gpu(|gpu| {
        let memory = Segments::new(1);
        let stale = adopt(gpu, memory.start, GRANULE).unwrap();
        round_trip(&stale, Route::Window, 0, 100);
        memory.replace(0);
        assert_stale(&stale, &adopt(gpu, memory.start, GRANULE).unwrap());
    });
}

pub fn a_cursor_reads_up_to_a_freed_segment() {
    on_gpu(|gpu| {
        let memory = Segments::new(2);
        let buffer = adopt(gpu, memory.start, 2 * GRANULE).unwrap();
        buffer.fill(.., 7).unwrap();
        memory.replace(1);
        let mut cursor = buffer.cursor();
        let mut out = [0; 8];
        cursor.seek(SeekFrom::Start(GRANULE - 64)).unwrap();
        (0..8).for_each(|_| cursor.read_exact(&mut out).unwrap());
        assert_eq!(out, [7; 8]);
        assert!(
            cursor
                .read(&mut out)
                .unwrap_err()
                .to_string()
                .contains("has been freed")
        );
    });
}

/// Fills the middle of a block through an adopted buffer, and checks all of the block.
pub fn fill_the_middle(gpu: &Gpu, start: u64, size: u64) {
    let margin = 300_001;
    let mut expected = pattern(1, size);
    upload(start, &expected);
    cuda::call("cuCtxSynchronize", &[]);
    let tensor = adopt(gpu, start + margin, size - 2 * margin).unwrap();
    let bytes = pattern(2, tensor.len());
    let route = Route::Window;
    tensor.write_via(route, 0, &bytes).unwrap();
    expected[margin as usize..][..bytes.len()].copy_from_slice(&bytes);
    assert!(download(start, size) == expected && read(&tensor, route, 0, tensor.len()) == bytes);
}

pub fn a_tensor_in_the_middle_of_a_block() {
    on_gpu(|gpu| {
        let block = Plain::new(4 * MIB);
        fill_the_middle(gpu, block.0, 4 * MIB);
        refused(
            adopt(gpu, block.0 + 8, 4 * MIB),
            &["allocation ends after 4194296 bytes"],
        );
    });
}

pub fn a_range_over_several_segments() {
    on_gpu(|gpu| {
        let memory = Segments::new(3);
        fill_the_middle(gpu, memory.start, 3 * GRANULE);
        let buffer = adopt(gpu, memory.start, 3 * GRANULE).unwrap();
        let lease = buffer.lease(GRANULE - 5..GRANULE + 3).unwrap();
        assert_eq!(
            lease.views().map(|view| view.len()).collect::<Vec<_>>(),
            [5, 3]
        );
        lease.write_at(0, b"one seam").unwrap();
        assert_eq!(download(memory.start + GRANULE - 5, 8), b"one seam");
        refused(
            adopt(gpu, memory.start, 3 * GRANULE + 1),
            &["allocation ends"],
        );
    });
}

const SYNC_MEMOPS: u64 = 6;

pub fn virtual_memory_refuses_sync_memops() {
    on_gpu(|gpu| {
        let memory = Segments::new(1);
        let flags = cuda::get("cuCtxGetFlags", &[]);
        assert_eq!(
            cuda::status(
                "cuPointerSetAttribute",
                &[address(&1_u32), SYNC_MEMOPS, memory.start]
            ),
            801
        );
        let buffer = adopt(gpu, memory.start, GRANULE).unwrap();
        upload(memory.start, &[5; 4096]);
        buffer.wait_for(Stream::DEFAULT).unwrap();
        assert_eq!(read(&buffer, Route::Window, 0, 4096), [5; 4096]);
        assert_eq!(cuda::get("cuCtxGetFlags", &[]), flags);
    });
}

pub fn a_blocking_copy_has_landed_when_it_returns() {
    on_gpu(|gpu| {
        let block = Plain::new(GRANULE);
        let buffer = adopt(gpu, block.0, GRANULE).unwrap();
        assert_eq!(
            (
                cuda::get("cuPointerGetAttribute", &[SYNC_MEMOPS, block.0]),
                gpu.stats().maps
            ),
            (1, 0)
        );
        upload(block.0, &[5; 4096]);
        assert_eq!(read(&buffer, Route::Window, 0, 4096), [5; 4096]);
    });
}

pub fn pool_memory_goes_by_the_engine_without_seccomp() {
    on_gpu(|_| {
        let pooled = Pooled::new(MIB);
        let gpu = Gpu::builder().seccomp(false).map_after(2).open().unwrap();
        let buffer = adopt(&gpu, pooled.0, MIB).unwrap();
        for _ in 0..20 {
            assert_eq!(
                buffer.write_via(Route::Auto, 0, &[1]).unwrap(),
                Route::Engine
            );
        }
        round_trip(&buffer, Route::Auto, 0, MIB);
        assert!(matches!(
            refused(buffer.lease(0..8), &["gdrcopy: ", "driver: ", "Gpu::alloc"]),
            Error::NoWindow { .. }
        ));
        assert!(matches!(
            buffer.write_via(Route::Window, 0, &[1]),
            Err(Error::NoWindow { .. })
        ));
    });
}

pub fn managed_and_host_pointers_are_refused_by_name() {
    on_gpu(|gpu| {
        let managed = Plain(cuda::get("cuMemAllocManaged", &[MIB, 1]));
        let locked = gpu.alloc_host(64).unwrap();
        let pointers = [
            (managed.0, "managed memory"),
            (address(&*locked), "page-locked host memory"),
            (address(&[0_u8; 64]), "a host pointer"),
            (0, "does not know it"),
            (u64::MAX - 3, "overflows"),
        ];
        for (pointer, name) in pointers {
            assert!(matches!(
                refused(adopt(gpu, pointer, 64), &[name]),
                Error::NotDeviceMemory { .. }
            ));
        }
        assert_eq!(gpu.stats().maps, 0);
    });
}

pub fn sizes_and_numbers_out_of_range_are_refused() {
    assert!(matches!(
        Gpu::builder().device(u32::MAX).open(),
        Err(Error::NoSuchGpu { .. })
    ));
    assert!(matches!(
        refused(Gpu::builder().budget(KIB).open(), &["1024"]),
        Error::BudgetTooSmall { .. }
    ));
    on_gpu(|gpu| {
        for len in [1 << 50, u64::MAX] {
            assert!(matches!(
                refused(gpu.alloc(len), &["fits the GPU"]),
                Error::OutOfMemory { .. }
            ));
        }
        let empty = gpu.alloc(0).unwrap();
        empty
            .write_at(0, &[])
            .and(empty.flush())
            .and(empty.lease(..).unwrap().flush())
            .unwrap();
        assert!(matches!(
            empty.write_at(u64::MAX, &[1]),
            Err(Error::OutOfBounds { .. })
        ));
    });
}

pub fn a_forked_child_fails_and_undoes_nothing() {
    on_gpu(|gpu| {
        let buffer = gpu.alloc(8 * MIB).unwrap();
        round_trip(&buffer, Route::Engine, 0, 8 * MIB);
        let swap = buffer
            .swap_out(MIB, gpu.alloc_host(64).unwrap(), Stream::DEFAULT)
            .unwrap();
        let mut inherited = Some((buffer.lease(0..64).unwrap(), buffer, swap, gpu.clone()));
        let child = Forked::run(|| {
            let (lease, buffer, swap, gpu) = inherited.take().unwrap();
            let calls = [
                lease.store_u32(0, 1),
                lease.flush(),
                buffer.write_at(0, &[1]),
                buffer.flush(),
                buffer.backend().map(drop),
                buffer.lease(0..8).map(drop),
                buffer.leases(..).next().unwrap().map(drop),
                swap.wait().map(drop).map_err(Error::from),
                gpu.alloc(1).map(drop),
                gpu.close(),
            ];
            assert!(
                calls.iter().all(|call| matches!(call, Err(Error::Forked))),
                "{calls:?}"
            );
            assert_eq!(lease.views().count(), 0);
        });
        assert!(child.succeeded());
        let (lease, buffer, swap, _) = inherited.unwrap();
        lease.publish_u32(0, 0x0403_0201).unwrap();
        assert_eq!(download(buffer.device_ptr(), 4), [1, 2, 3, 4]);
        assert_eq!(*swap.wait().unwrap(), read(&buffer, Route::Window, MIB, 64));
    });
}

pub fn a_large_copy_with_page_locking_off() {
    let gpu = Gpu::builder().page_locking(false).open().unwrap();
    round_trip(&gpu.alloc(41 * MIB).unwrap(), Route::Auto, 3, 40 * MIB);
    assert_eq!(gpu.stats().staging, 0);
    gpu.close().unwrap();
}

pub fn an_address_space_limit_of_16_gib() {
    limit(Resource::As, 16 * GIB);
    let gpu = Gpu::builder().budget(32 * MIB).threads(1).open().unwrap();
    let buffer = gpu.alloc(64 * MIB).unwrap();
    for route in [Route::Window, Route::Auto] {
        round_trip(&buffer, route, 1, 40 * MIB);
    }
    let error = refused(gpu.alloc(15 * GIB), &["ulimit -v 16777216"]);
    assert!(matches!(error, Error::AddressSpace { .. }));
    drop(buffer);
    gpu.close().unwrap();
}

pub fn threads_without_a_context_are_left_without_one() {
    let gpu = Gpu::builder().budget(8 * MIB).open().unwrap();
    let work = || {
        let buffer = gpu.alloc(16 * MIB).unwrap();
        for route in [Route::Window, Route::Engine] {
            round_trip(&buffer, route, 5, 9 * MIB);
        }
        drop(buffer);
        assert_eq!(cuda::current_context(), 0);
    };
    thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(work))));
    gpu.close().unwrap();
    assert_eq!(cuda::current_context(), 0);
}

pub fn files_are_loaded_and_saved_after_a_swap() {
    const LEN: u64 = 21 * MIB + 5;
    on_gpu(|gpu| {
        let buffer = gpu.alloc(LEN + 3).unwrap();
        let stream = gpu.create_stream().unwrap();
        let mut bytes = pattern(1, LEN + 7);
        let mut host = gpu.alloc_host(MIB as usize).unwrap();
        buffer.copy_from_file(3.., file_of(&bytes), 7).unwrap();
        assert!(download(buffer.device_ptr() + 3, LEN) == bytes[7..]);

        host.fill(9);
        bytes[7..][..MIB as usize].fill(9);
        let swap = buffer.swap_in(3, host, &stream).unwrap();
        let file = file_of(&[]);
        buffer.copy_to_file(3.., &file, 0).unwrap();
        assert!(contents(&file) == bytes[7..] && swap.is_done().unwrap());
    });
}

pub fn swaps_keep_their_stream_s_order() {
    on_gpu(|gpu| {
        let buffer = gpu.alloc(4 * MIB).unwrap();
        let raw = cuda::get("cuStreamCreate", &[1]);
        // SAFETY: the stream is destroyed after its last use.
        let stream = unsafe { Stream::from_raw(raw as *mut _) };
        let host = |byte| {
            let mut host = gpu.alloc_host(MIB as usize).unwrap();
            host.fill(byte);
            host
        };
        let first = buffer.swap_in(0, host(1), stream).unwrap();
        cuda::call("cuMemsetD8Async", &[buffer.device_ptr(), 2, 4, raw]);
        let back = buffer.swap_out(2, host(0), stream).unwrap().wait().unwrap();
        assert!(back[..4] == [2, 2, 1, 1] && first.is_done().unwrap());

        // Copies and leases wait for a swap, and one that is dropped keeps its host memory.
        drop(buffer.swap_in(MIB, host(3), stream).unwrap());
        let _unrelated = host(4);
        assert_eq!(read(&buffer, Route::Window, 2 * MIB - 4, 4), [3; 4]);
        let _pending = buffer.swap_in(2 * MIB, host(5), stream).unwrap();
        assert_eq!(
            buffer.lease(2 * MIB..).unwrap().load_u32(0).unwrap(),
            0x0505_0505
        );

        let rejected = buffer.swap_in(4 * MIB - 1, host(6), stream).unwrap_err();
        assert!(matches!(rejected.error, Error::OutOfBounds { .. }) && rejected.value[0] == 6);

        // A swap also keeps the device memory.
        let last = buffer.swap_out(MIB, host(0), stream).unwrap();
        drop(buffer);
        assert!(last.wait().unwrap().iter().all(|&byte| byte == 3));
        cuda::call("cuStreamDestroy_v2", &[raw]);
    });
}

pub fn forgotten_leases_and_swaps_keep_what_they_use() {
    let _context = Context::of(0);
    let gpu = Gpu::builder().open().unwrap();
    let leased = gpu.alloc(MIB).unwrap();
    let swapped = gpu.alloc(MIB).unwrap();
    let lease = leased.lease(0..8).unwrap();
    let mut host = gpu.alloc_host(8).unwrap();
    let mapping = lease.views().next().unwrap().as_mut_ptr();
    let pointers = [&leased, &swapped].map(Buffer::device_ptr);
    host.fill(7);
    lease.publish_u32(0, 0x0606_0606).unwrap();
    mem::forget((lease, swapped.swap_in(0, host, Stream::DEFAULT).unwrap()));
    drop((leased, swapped));
    gpu.trim();
    assert!(matches!(gpu.close(), Err(Error::InUse { .. })));
    // SAFETY: the lease was never dropped, so its mapping is live.
    assert_eq!(unsafe { mapping.read_volatile() }, 6);
    assert_eq!(
        pointers.map(|pointer| download(pointer, 4)),
        [[6; 4], [7; 4]]
    );
}

#[cfg(feature = "cudarc")]
pub fn a_cudarc_slice_is_adopted_and_given_back() {
    use gdr_window::cudarc::driver::CudaContext;

    let gpu = Gpu::builder().open().unwrap();
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let mut slice = stream.clone_htod(&[7_u32; 1024]).unwrap();
    stream.memset_zeros(&mut slice.slice_mut(..1)).unwrap();
    let spare = stream.alloc_zeros::<u8>(8).unwrap();
    cuda::call("cuCtxSetCurrent", &[0]);

    let buffer = gpu.adopt(slice).unwrap();
    assert_eq!(read(&buffer, Route::Auto, 0, 5), [0, 0, 0, 0, 7]);
    buffer.write_at(4, &[9]).unwrap();
    let buffer = buffer.into_slice::<f32>().unwrap_err().value;
    let swap = buffer
        .swap_in(8, gpu.alloc_host(4).unwrap(), &stream)
        .unwrap();
    let rejected = buffer.into_slice::<u32>().unwrap_err();
    assert!(matches!(rejected.error, Error::InUse { count: 1, .. }));
    drop(swap);
    let slice = rejected.value.into_slice::<u32>().unwrap();
    drop(gpu.adopt(spare).unwrap());
    assert_eq!(cuda::current_context(), 0);

    assert_eq!(stream.clone_dtoh(&slice).unwrap()[..4], [0, 9, 0, 7]);
    gpu.close().unwrap();
}
