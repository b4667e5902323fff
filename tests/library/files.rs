//! Copies between buffers and files, on the simulator and the doubles.

use std::{
    fs::{File, OpenOptions},
    io::{self, ErrorKind, Read, Seek},
    os::unix::fs::{FileExt, OpenOptionsExt},
    thread,
    time::Duration,
};

use gdr_window::{
    Buffer, Error, GIB, Gpu, GpuBuilder, MIB, Result, Route,
    sim::{Call, Sim},
};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use rustix::process::Resource;

use crate::{
    scenarios::field_faults,
    support::{
        doubles::{Doubles, Setup, driver},
        kit::{contents, file_of, limit, pattern, read, refused},
    },
};

/// The settings that change how a file is copied: many threads, one, and no staging buffer.
const SETTINGS: [fn(GpuBuilder) -> GpuBuilder; 3] = [
    |gpu| gpu.threads(5),
    |gpu| gpu.threads(0),
    |gpu| gpu.page_locking(false),
];

fn open(len: u64, settings: fn(GpuBuilder) -> GpuBuilder) -> (Sim, Gpu, Buffer) {
    let sim = Sim::new().unwrap();
    let gpu = settings(Gpu::builder().sim(&sim)).open().unwrap();
    let buffer = gpu.alloc(len).unwrap();
    (sim, gpu, buffer)
}

/// Returns how far a copy came before its file failed, at which offset that was, and how.
#[track_caller]
fn stopped(result: Result<()>) -> (u64, u64, ErrorKind) {
    let error = result.unwrap_err();
    let Error::Partial {
        done, ref cause, ..
    } = error
    else {
        panic!("{error}")
    };
    let Error::File { offset, .. } = **cause else {
        panic!("{error}")
    };
    (done, offset, io::Error::from(error).kind())
}

proptest! {
    #![proptest_config(Config { cases: 24, rng_seed: RngSeed::Fixed(12), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_range_is_loaded_and_saved_and_leaves_its_neighbours_alone(
        len in prop_oneof![0..5000_u64, 0..9 * MIB],
        offset in 0..3 * MIB,
        file_offset in 0..3 * MIB,
        settings in 0..SETTINGS.len(),
    ) {
        let (_, _, buffer) = open(offset + len + 9, SETTINGS[settings]);
        let bytes = pattern(1, file_offset + len + 9);
        let skipped = file_offset as usize;
        let mut source = file_of(&bytes);
        let wanted = &bytes[skipped..][..len as usize];
        buffer.copy_from_file(offset..offset + len, &source, file_offset).unwrap();
        let expected = [&vec![0; offset as usize], wanted, &[0; 9]].concat();
        assert!(read(&buffer, Route::Window, 0, buffer.len()) == expected);
        assert_eq!(source.stream_position().unwrap(), 0);

        let copy = file_of(&vec![7; bytes.len()]);
        buffer.copy_to_file(offset..offset + len, &copy, file_offset).unwrap();
        assert!(contents(&copy) == [&vec![7; skipped], wanted, &[7; 9]].concat());
    }
}

#[test]
fn offsets_past_4_gib_stay_whole_and_host_memory_stays_bounded() {
    let (sim, gpu, buffer) = open(6 * GIB, |gpu| gpu.threads(20));
    let bytes = pattern(2, 100 * MIB);
    let file = file_of(&[]);
    let range = 5 * GIB + 3..5 * GIB + 3 + 100 * MIB;
    buffer
        .write_via(Route::Engine, range.start, &bytes)
        .unwrap();
    buffer.copy_to_file(range, &file, 4 * GIB + 1).unwrap();
    assert_eq!(file.metadata().unwrap().len(), 4 * GIB + 1 + 100 * MIB);
    buffer
        .copy_from_file(..100 * MIB, &file, 4 * GIB + 1)
        .unwrap();
    assert!(read(&buffer, Route::Engine, 0, 100 * MIB) == bytes);
    assert!(sim.counts().page_locked <= 56 * MIB && gpu.stats().maps == 0);
}

#[test]
fn more_callers_than_staging_buffers_each_get_their_bytes() {
    const EACH: u64 = 5 * MIB;
    let (sim, _, buffer) = open(16 * EACH, |gpu| gpu.threads(14));
    let bytes = pattern(7, 16 * EACH);
    let buffer = &buffer;
    let source = &file_of(&bytes);
    let copy = &file_of(&[]);
    sim.set_delay(Call::Copy, Duration::from_millis(2), Duration::ZERO);
    thread::scope(|scope| {
        for start in (0..16).map(|index| index * EACH) {
            scope.spawn(move || {
                buffer
                    .copy_from_file(start..start + EACH, source, start)
                    .unwrap();
                buffer
                    .copy_to_file(start..start + EACH, copy, start)
                    .unwrap();
            });
        }
    });
    assert!(contents(copy) == bytes && sim.counts().page_locked <= 56 * MIB);
}

#[test]
fn a_short_file_is_copied_to_its_last_byte() {
    for settings in SETTINGS {
        for has in [0, 1, 2 * MIB - 5, 7 * MIB + 3] {
            let (_, _, buffer) = open(20 * MIB, settings);
            let bytes = pattern(3, 5 + has);
            let stop = stopped(buffer.copy_from_file(9.., file_of(&bytes), 5));
            assert_eq!(stop, (has, 5 + has, ErrorKind::UnexpectedEof));
            let expected = [&bytes[5..], &vec![0; (20 * MIB - 9 - has) as usize]].concat();
            assert!(read(&buffer, Route::Engine, 9, 20 * MIB - 9) == expected);
        }
    }
}

#[test]
fn a_full_disk_says_how_much_was_written() {
    const ROOM: u64 = 5 * MIB + 100;
    let full = OpenOptions::new().write(true).open("/dev/full").unwrap();
    let (_, _, buffer) = open(MIB, |gpu| gpu);
    assert_eq!(
        stopped(buffer.copy_to_file(.., &full, 0)),
        (0, 0, ErrorKind::StorageFull)
    );
    refused(
        buffer.copy_to_file(.., &full, 0),
        &["first 0 of 1048576 bytes", "make room"],
    );

    // A limit on file sizes stops a write midway, as a disk that fills up does.
    Doubles::none().run(|| {
        let bytes = pattern(4, 12 * MIB);
        let buffers = SETTINGS.map(|settings| open(12 * MIB, settings).2);
        for buffer in &buffers {
            buffer.write_at(0, &bytes).unwrap();
        }
        // SAFETY: ignoring a signal runs no code.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        limit(Resource::Fsize, ROOM);
        for buffer in buffers {
            let file = file_of(&[]);
            assert_eq!(
                stopped(buffer.copy_to_file(.., &file, 7)),
                (ROOM - 7, ROOM, ErrorKind::FileTooLarge)
            );
            assert!(contents(&file)[7..] == bytes[..ROOM as usize - 7]);
        }
    });
}

#[test]
fn a_failed_engine_copy_says_how_much_is_done() {
    let bytes = pattern(5, 12 * MIB);
    let (sim, _, buffer) = open(12 * MIB, |gpu| gpu.threads(3));
    let done = |result| match result {
        Err(Error::Partial { done, .. }) => done,
        Err(Error::Call { .. }) => 0,
        other => panic!("{other:?}"),
    };
    for nth in 0..6 {
        buffer.fill(.., 0).unwrap();
        sim.fail(Call::Copy, nth, 1);
        let loaded = done(buffer.copy_from_file(.., file_of(&bytes), 0));
        assert!(read(&buffer, Route::Engine, 0, loaded) == bytes[..loaded as usize]);

        let file = file_of(&[]);
        buffer.write_at(0, &bytes).unwrap();
        sim.fail(Call::Copy, nth, 1);
        let saved = done(buffer.copy_to_file(.., &file, 0)) as usize;
        assert!(contents(&file)[..saved] == bytes[..saved]);
    }
}

#[test]
fn unsuitable_files_and_ranges_are_refused() {
    let (_, _, buffer) = open(100, |gpu| gpu);
    let named = tempfile::NamedTempFile::new().unwrap();
    let (reader, writer) = io::pipe().unwrap();
    refused(
        buffer.copy_from_file(.., &reader, 0),
        &["a pipe or a socket has no offsets"],
    );
    refused(
        buffer.copy_to_file(.., &writer, 0),
        &["a pipe or a socket has no offsets"],
    );
    let appending = OpenOptions::new().append(true).open(&named).unwrap();
    refused(
        buffer.copy_to_file(.., &appending, 0),
        &["open for appending"],
    );
    refused(
        buffer.copy_from_file(.., &appending, 0),
        &["cannot read", "that kind of access"],
    );
    refused(
        buffer.copy_to_file(.., File::open(&named).unwrap(), 0),
        &["cannot write", "that kind of access"],
    );
    assert_eq!(
        stopped(buffer.copy_from_file(.., File::open("/").unwrap(), 0)).2,
        ErrorKind::IsADirectory
    );
    refused(
        buffer.copy_to_file(..101, &named, 0),
        &["there are only 100 bytes"],
    );
    for file_offset in [u64::MAX, i64::MAX as u64] {
        refused(
            buffer.copy_to_file(.., &named, file_offset),
            &["past the largest possible file"],
        );
    }
    assert_eq!(contents(named.as_file()), b"");
}

#[test]
fn a_cursor_sees_what_a_file_brought() {
    let (_, _, buffer) = open(MIB, |gpu| gpu);
    let file = file_of(&[]);
    let mut cursor = buffer.cursor();
    let mut byte = [0];
    (0..100).for_each(|_| cursor.read_exact(&mut byte).unwrap());
    file.write_all_at(&[9], 0).unwrap();
    buffer.copy_from_file(100..101, &file, 0).unwrap();
    cursor.read_exact(&mut byte).unwrap();
    assert_eq!(byte, [9]);
}

/// The double runs a copy only when it is waited for, so a missing wait gives wrong bytes.
#[test]
fn files_wait_for_the_engine_and_for_swaps() {
    driver().run_cleanly(field_faults::files_are_loaded_and_saved_after_a_swap);
    let without_locking = Doubles::new(Setup::CudaOnly).knob("host_lock_limit", MIB as i64);
    without_locking.run_cleanly(field_faults::files_are_loaded_and_saved_after_a_swap);
}

/// Copies through descriptors that have `O_DIRECT`.
mod direct_io {
    use std::{os::fd::AsRawFd, path::Path, process::Command, sync::Barrier};

    use memmap2::MmapOptions;
    use proptest::test_runner::TestRunner;
    use rustix::{
        fs::{Advice, FlockOperation, OFlags, fadvise, fcntl_getfl, fcntl_lock},
        param::page_size,
    };
    use tempfile::NamedTempFile;

    use super::*;
    use crate::support::{effort::scaled, kit::Forked};

    /// A temporary file with these bytes, none of which is in the page cache.
    fn uncached(bytes: &[u8]) -> NamedTempFile {
        let named = NamedTempFile::new().unwrap();
        overwrite(named.as_file(), bytes);
        let unaligned = open_direct(named.path(), OFlags::WRONLY).write_at(&[0], 1);
        assert_eq!(
            unaligned.map_err(|error| error.kind()),
            Err(ErrorKind::InvalidInput),
            "set TMPDIR to a folder whose file system enforces the alignment of O_DIRECT"
        );
        named
    }

    /// Writes to the start of a file, and empties its page cache.
    fn overwrite(file: &File, bytes: &[u8]) {
        file.write_all_at(bytes, 0).unwrap();
        file.sync_data().unwrap();
        fadvise(file, 0, None, Advice::DontNeed).unwrap();
    }

    fn open_direct(path: &Path, access: OFlags) -> File {
        OpenOptions::new()
            .read(access != OFlags::WRONLY)
            .write(access != OFlags::RDONLY)
            .custom_flags(libc::O_DIRECT | libc::O_NOATIME)
            .open(path)
            .unwrap()
    }

    /// Returns how many of the file's first `len` bytes are in the page cache.
    fn cached(file: &File, len: u64) -> u64 {
        let len = len as usize;
        let map = MmapOptions::new().len(len).map_raw_read_only(file).unwrap();
        let mut pages = vec![0_u8; len.div_ceil(page_size())];
        // SAFETY: the range is mapped, and `pages` has a byte for each of its pages.
        let status = unsafe { libc::mincore(map.as_mut_ptr().cast(), len, pages.as_mut_ptr()) };
        assert_eq!(status, 0);
        (pages.iter().filter(|&&page| page & 1 == 1).count() * page_size()) as u64
    }

    /// Offsets and lengths of any size, many of them on or beside the end of a block or a chunk.
    fn sizes() -> impl Strategy<Value = u64> {
        let near = |unit: u64| {
            (0..3_u64, -1..=1_i64).prop_map(move |(n, by)| (n * unit).saturating_add_signed(by))
        };
        prop_oneof![
            0..9000_u64,
            0..5 * MIB,
            near(512),
            near(4096),
            near(2 * MIB)
        ]
    }

    #[test]
    #[ignore = "needs a temporary folder whose file system has O_DIRECT"]
    fn any_range_agrees_with_a_plain_model() {
        let mut runner = TestRunner::new(Config {
            cases: scaled(150, 3000),
            rng_seed: RngSeed::Fixed(13),
            failure_persistence: None,
            ..Config::default()
        });
        let cases = (sizes(), sizes(), sizes(), 0..5000_u64, 0..SETTINGS.len());
        let outcome = runner.run(&cases, |(file_len, file_offset, len, offset, settings)| {
            let (_, _, buffer) = open(offset + len + 9, SETTINGS[settings]);
            let range = offset..offset + len;
            let mut in_file = pattern(1, file_len);
            let mut in_buffer = pattern(2, buffer.len());
            let named = uncached(&in_file);
            let mut reader = open_direct(named.path(), OFlags::RDONLY);
            let mut writer = open_direct(named.path(), OFlags::WRONLY);
            let flags = fcntl_getfl(&writer).unwrap();
            buffer.write_at(0, &in_buffer).unwrap();

            let loaded = buffer.copy_from_file(range.clone(), &reader, file_offset);
            let has = file_len.saturating_sub(file_offset).min(len);
            if has < len {
                let expected = (has, file_offset + has, ErrorKind::UnexpectedEof);
                assert_eq!(stopped(loaded), expected);
            } else {
                loaded.unwrap();
            }
            let source = &in_file[file_offset.min(file_len) as usize..][..has as usize];
            in_buffer[offset as usize..][..has as usize].copy_from_slice(source);
            assert!(read(&buffer, Route::Engine, 0, buffer.len()) == in_buffer);

            let saved = pattern(3, len);
            buffer.write_at(offset, &saved).unwrap();
            buffer.copy_to_file(range.clone(), &writer, file_offset)?;
            if len > 0 {
                in_file.resize(file_len.max(file_offset + len) as usize, 0);
                in_file[file_offset as usize..][..len as usize].copy_from_slice(&saved);
            }
            // A direct read must see the edges, which may not have reached the disk yet.
            buffer.fill(.., 0).unwrap();
            buffer.copy_from_file(range, &reader, file_offset)?;
            assert!(read(&buffer, Route::Engine, offset, len) == saved);
            assert!(contents(named.as_file()) == in_file);

            assert_eq!(fcntl_getfl(&writer).unwrap(), flags);
            assert_eq!(reader.stream_position().unwrap(), 0);
            assert_eq!(writer.stream_position().unwrap(), 0);
            Ok(())
        });
        outcome.unwrap();
    }

    /// Checks the bytes and the page cache of a file of `len` bytes, after copies of nearly all.
    fn check_that_only_edges_are_cached(path: &Path, len: u64, block: u64) {
        let plain = File::options().read(true).write(true).open(path).unwrap();
        let direct = open_direct(path, OFlags::RDWR);
        for settings in SETTINGS {
            let mut expected = pattern(4, len);
            overwrite(&plain, &expected);
            let (_, _, buffer) = open(len, settings);
            let inner = 4099..len as usize - 3;
            buffer.copy_from_file(5..len - 4097, &direct, 4099).unwrap();
            assert!(read(&buffer, Route::Engine, 5, len - 4102) == expected[inner.clone()]);
            let stop = stopped(buffer.copy_from_file(.., &direct, 77));
            assert_eq!(stop, (len - 77, len, ErrorKind::UnexpectedEof));
            assert_eq!(cached(&plain, len), 0);

            let saved = pattern(5, len - 4102);
            buffer.write_at(5, &saved).unwrap();
            buffer.copy_to_file(5..len - 4097, &direct, 4099).unwrap();
            assert!(cached(&plain, len) <= 2 * block.max(page_size() as u64));
            expected[inner].copy_from_slice(&saved);
            let mut found = vec![0; len as usize];
            plain.read_exact_at(&mut found, 0).unwrap();
            assert!(found == expected);
        }
    }

    #[test]
    #[ignore = "needs a temporary folder whose file system has O_DIRECT"]
    fn only_the_edges_of_a_write_are_cached() {
        let named = uncached(&[]);
        check_that_only_edges_are_cached(named.path(), 9 * MIB + 100, 64 << 10);
    }

    /// A block device over a temporary file.
    struct LoopDevice(String);

    impl LoopDevice {
        fn new(len: u64, block: u64) -> Self {
            let backing = NamedTempFile::new().unwrap();
            backing.as_file().set_len(len).unwrap();
            let output = Command::new("losetup")
                .args(["--find", "--show", "--sector-size", &block.to_string()])
                .arg(backing.path())
                .output()
                .unwrap();
            assert!(output.status.success(), "{output:?}");
            Self(String::from_utf8(output.stdout).unwrap().trim().into())
        }
    }

    impl Drop for LoopDevice {
        fn drop(&mut self) {
            _ = Command::new("losetup").args(["--detach", &self.0]).status();
        }
    }

    #[test]
    #[ignore = "needs root, and loop devices with blocks of 32 KiB, as from Linux 6.15"]
    fn a_loop_device_works_with_any_block_size() {
        for block in [512, 4096, 32 << 10] {
            let len = 9 * MIB + block;
            let device = LoopDevice::new(len, block);
            let path = Path::new(&device.0);
            check_that_only_edges_are_cached(path, len, block);
            let (_, _, buffer) = open(MIB, |gpu| gpu);
            let direct = open_direct(path, OFlags::WRONLY);
            let stop = stopped(buffer.copy_to_file(.., &direct, len - 70_001));
            assert_eq!(stop, (70_001, len, ErrorKind::StorageFull));
        }
    }

    /// Saves every `savers`th piece of `bytes`, from the `first` on, and loads each back.
    fn save_pieces(file: &File, bytes: &[u8], piece: u64, first: usize, savers: usize) {
        let (_, _, buffer) = open(piece, |gpu| gpu.threads(2));
        let pieces = bytes.chunks(piece as usize).zip(0..);
        for (bytes, index) in pieces.skip(first).step_by(savers) {
            buffer.write_at(0, bytes).unwrap();
            buffer.copy_to_file(.., file, index * piece).unwrap();
            buffer.fill(.., 0).unwrap();
            buffer.copy_from_file(.., file, index * piece).unwrap();
            assert!(read(&buffer, Route::Engine, 0, piece) == bytes);
        }
    }

    #[test]
    #[ignore = "needs a temporary folder whose file system has O_DIRECT"]
    fn threads_save_adjacent_ranges_through_one_descriptor() {
        const SAVERS: usize = 4;
        for (piece, count) in [(301, 800), (9001, 400), (MIB + 1, 24)] {
            let bytes = pattern(6, piece * count);
            let named = uncached(&[]);
            let direct = open_direct(named.path(), OFlags::RDWR);
            let flags = fcntl_getfl(&direct).unwrap();
            let start = Barrier::new(SAVERS);
            let save = |first| {
                start.wait();
                save_pieces(&direct, &bytes, piece, first, SAVERS);
            };
            thread::scope(|scope| {
                for first in 0..SAVERS {
                    scope.spawn(move || save(first));
                }
            });
            assert_eq!(fcntl_getfl(&direct).unwrap(), flags);
            assert!(cached(named.as_file(), piece * count) <= count * (64 << 10));
            assert!(contents(named.as_file()) == bytes);
        }
    }

    #[test]
    #[ignore = "needs a temporary folder whose file system has O_DIRECT"]
    fn processes_save_adjacent_ranges_through_one_descriptor() {
        Doubles::none().run(|| {
            let bytes = pattern(7, 9001 * 1500);
            let named = uncached(&[]);
            let direct = open_direct(named.path(), OFlags::RDWR);
            let flags = fcntl_getfl(&direct).unwrap();
            let savers =
                [0, 1, 2].map(|first| Forked::run(|| save_pieces(&direct, &bytes, 9001, first, 3)));
            assert_eq!(savers.map(Forked::succeeded), [true; 3]);
            assert_eq!(fcntl_getfl(&direct).unwrap(), flags);
            assert!(contents(named.as_file()) == bytes);
        });
    }

    #[test]
    #[ignore = "needs a temporary folder whose file system has O_DIRECT"]
    fn the_callers_record_lock_is_kept() {
        let (_, _, buffer) = open(MIB, |gpu| gpu);
        let named = uncached(&[]);
        let direct = open_direct(named.path(), OFlags::RDWR);
        fcntl_lock(&direct, FlockOperation::LockExclusive).unwrap();
        buffer.copy_to_file(.., &direct, 1).unwrap();
        buffer.copy_from_file(.., &direct, 1).unwrap();
        let mut query = libc::flock {
            l_type: libc::F_WRLCK as i16,
            l_whence: libc::SEEK_SET as i16,
            l_start: 0,
            l_len: 0,
            l_pid: 0,
        };
        // SAFETY: the command takes a pointer to a `flock`, and changes nothing else.
        let status = unsafe { libc::fcntl(direct.as_raw_fd(), libc::F_OFD_GETLK, &raw mut query) };
        assert_eq!((status, query.l_type), (0, libc::F_WRLCK as i16));
    }

    #[test]
    #[ignore = "needs a temporary folder whose file system has O_DIRECT"]
    fn a_failed_write_says_how_much_is_done_and_keeps_the_flags() {
        Doubles::none().run(|| {
            let bytes = pattern(8, 3 * MIB);
            let buffers = SETTINGS.map(|settings| open(3 * MIB, settings).2);
            for buffer in &buffers {
                buffer.write_at(0, &bytes).unwrap();
            }
            // SAFETY: ignoring a signal runs no code.
            unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
            // The limit falls in the last block, in a whole block, between two, and in the first.
            for room in [3 * MIB + 2, MIB + 100, MIB, 2000] {
                limit(Resource::Fsize, room);
                for buffer in &buffers {
                    let named = uncached(&[]);
                    let direct = open_direct(named.path(), OFlags::WRONLY);
                    let flags = fcntl_getfl(&direct).unwrap();
                    let stop = stopped(buffer.copy_to_file(.., &direct, 7));
                    assert_eq!(stop, (room - 7, room, ErrorKind::FileTooLarge));
                    assert!(contents(named.as_file())[7..] == bytes[..room as usize - 7]);
                    assert_eq!(fcntl_getfl(&direct).unwrap(), flags);
                }
            }
        });
    }

    #[test]
    #[ignore = "needs a temporary folder whose file system has O_DIRECT"]
    fn the_wrong_kind_of_access_is_refused_and_keeps_the_flags() {
        let (_, _, buffer) = open(100, |gpu| gpu);
        let named = uncached(&[1; 200]);
        let reader = open_direct(named.path(), OFlags::RDONLY);
        let writer = open_direct(named.path(), OFlags::WRONLY);
        let flags = fcntl_getfl(&reader).unwrap();
        let words = ["first 0 of 100 bytes", "that kind of access"];
        refused(buffer.copy_to_file(.., &reader, 1), &words);
        refused(buffer.copy_from_file(.., &writer, 1), &words);
        assert_eq!(fcntl_getfl(&reader).unwrap(), flags);
        assert_eq!(contents(named.as_file()), [1; 200]);
    }
}
