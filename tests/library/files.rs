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
#[ignore = "needs a temporary folder whose file system has O_DIRECT"]
fn direct_io_works_at_any_offset_in_the_buffer() {
    let bytes = pattern(6, 9 * MIB);
    let named = tempfile::NamedTempFile::new().unwrap();
    let direct = OpenOptions::new()
        .read(true)
        .write(true)
        .custom_flags(libc::O_DIRECT)
        .open(&named)
        .unwrap();
    for settings in SETTINGS {
        let (_, _, buffer) = open(20 * MIB, settings);
        buffer.write_at(3, &bytes).unwrap();
        buffer.copy_to_file(3..3 + 9 * MIB, &direct, 4096).unwrap();
        buffer
            .copy_from_file(11 * MIB - 1..20 * MIB - 1, &direct, 4096)
            .unwrap();
        assert!(read(&buffer, Route::Engine, 11 * MIB - 1, 9 * MIB) == bytes);
    }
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
