"""Copies between buffers and files."""

import errno
import fcntl
import gzip
import io
import os
import tempfile
from pathlib import Path
from typing import Any

import gdr_window as gw
import pytest
from kit import MIB, holding, noise, run_script


def test_a_file_goes_both_ways(gpu: gw.Gpu, tmp_path: Path) -> None:
    data = noise(9 * MIB + 1)
    path = tmp_path / "data"
    with path.open("wb") as file:
        file.write(b"headXX")  # still in Python's own buffer
        holding(gpu, b"." + data).copy_to_file(file, 4, offset=1)
    assert path.read_bytes() == b"head" + data

    buffer = holding(gpu, bytes(len(data)))
    with path.open("rb") as file:
        assert file.read(2) == b"he"
        buffer.copy_from_file(file, 1, offset=2, nbytes=3)
        assert buffer.read(0, 6) == b"\0\0ead\0" and file.read(2) == b"ad"
        buffer.copy_from_file(file.fileno(), 4)
    assert buffer.read(0, len(data)) == data


@pytest.mark.parametrize("buffering", [0, -1])
def test_a_temporary_file_reads_back_what_was_written(buffering: int) -> None:
    with tempfile.NamedTemporaryFile(buffering=buffering) as file:
        file.write(b"old old")
        file.seek(0)
        assert file.read(1) == b"o"
        holding(gw.Gpu("sim"), b"new").copy_to_file(file, 4)
        assert file.read() == b"ld new"


def test_a_short_file_says_how_much_it_had(gpu: gw.Gpu, tmp_path: Path) -> None:
    buffer = gpu.alloc(20 * MIB)
    data = noise(5 * MIB + 3)
    path = tmp_path / "short"
    path.write_bytes(data)
    with path.open("rb") as file, pytest.raises(EOFError, match=f"first {len(data)} of") as raised:
        buffer.copy_from_file(file, 0)
    assert buffer.read(0, raised.value.done) == data


def test_a_full_disk_is_an_os_error(gpu: gw.Gpu) -> None:
    with open("/dev/full", "wb") as file, pytest.raises(OSError, match="first 0 of 100") as raised:
        gpu.alloc(100).copy_to_file(file, 0)
    assert (raised.value.errno, raised.value.done) == (errno.ENOSPC, 0)


def test_what_is_not_a_plain_file_is_refused(tmp_path: Path) -> None:
    buffer = holding(gw.Gpu("sim"), b"safe")
    path = tmp_path / "file.gz"
    path.write_bytes(gzip.compress(b"text"))
    reader, writer = os.pipe()
    with gzip.open(path) as packed, path.open() as text, path.open("ab") as appending:
        others: list[Any] = [packed, text, io.BytesIO(b"text"), path, str(path), None, True]
        for other in others:
            with pytest.raises(TypeError, match="not a plain binary file"):
                buffer.copy_from_file(other, 0)
        with pytest.raises(ValueError, match="appending"):
            buffer.copy_to_file(appending, 0)
        with pytest.raises(IndexError, match="only 4 bytes"):
            buffer.copy_from_file(reader, 0, offset=5)
    with pytest.raises(ValueError, match="closed file"):
        buffer.copy_from_file(appending, 0)
    for descriptor, words in [(reader, "a pipe"), (-1, "Bad file descriptor")]:
        with pytest.raises(OSError, match=words):
            buffer.copy_from_file(descriptor, 0)
    os.close(reader)
    os.close(writer)
    assert buffer.read(0, 4) == b"safe" and gzip.decompress(path.read_bytes()) == b"text"


def test_the_caller_s_lock_stays(tmp_path: Path) -> None:
    buffer = holding(gw.Gpu("sim"), b"data")
    path = tmp_path / "locked"
    try_lock = f"""
        import fcntl
        try:
            fcntl.lockf(open({str(path)!r}, "r+b"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("locked")
    """
    with path.open("w+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        buffer.copy_to_file(file, 0)
        buffer.copy_from_file(file.fileno(), 0)
        assert run_script(try_lock) == "locked\n"
    assert (run_script(try_lock), path.read_bytes()) == ("", b"data")
