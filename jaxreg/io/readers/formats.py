"""Selecting a reader from the first bytes of a file, after any decompression."""

__lazy_modules__ = ["jaxreg.io.readers.typed", "jaxreg.io.readers.workbooks"]

import bz2
import gzip
import io
import lzma
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa

from jaxreg.io.readers.base import RawTable, ReadOptions
from jaxreg.io.readers.delimited import open_delimited
from jaxreg.io.readers.typed import open_columnar, open_json_lines, open_stata
from jaxreg.io.readers.workbooks import open_workbook

type BinaryStream = IO[bytes] | io.BufferedIOBase | pa.NativeFile

# A compressed file may expand to the larger of these two limits.
MAX_EXPANDED_BYTES = 2**28
MAX_EXPANSION_RATIO = 100
ZIP_SIGNATURE = b"PK\x03\x04"
XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"
DECOMPRESSORS: dict[bytes, Callable[[Path], BinaryStream]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda path: pa.input_stream(path, compression="zstd"),
}


@contextmanager
def open_raw_table(
    path: Path, options: ReadOptions, expected_names: Collection[str]
) -> Iterator[RawTable]:
    """Open a file, a directory of Parquet files, or standard input if `path` is "-"."""
    if path.is_dir():
        _reject_sheet_option(options)
        yield open_columnar(path, "parquet")
        return
    with tempfile.TemporaryDirectory() as directory:
        if str(path) == "-" or not path.is_file():  # readers seek, so copy a pipe to a file
            copy = Path(directory, "input")
            pipe = sys.stdin.buffer if str(path) == "-" else path.open("rb")
            with pipe, copy.open("wb") as file:
                shutil.copyfileobj(pipe, file)
            path = copy
        path = _decompress(path, Path(directory, "expanded"))
        yield _open_file(path, options, expected_names)


def _open_file(path: Path, options: ReadOptions, expected_names: Collection[str]) -> RawTable:
    signature = _read_signature(path)
    if not signature:
        raise ValueError("The file is empty.")
    if signature.startswith((ZIP_SIGNATURE, XLS_SIGNATURE)):
        return open_workbook(path, options, expected_names)
    _reject_sheet_option(options)
    if signature.startswith(b"PAR1"):
        return open_columnar(path, "parquet")
    if signature.startswith(b"ARROW1"):
        return open_columnar(path, "feather")
    if re.match(rb"<stata_dta>|[\x69-\x73][\x01\x02]\x01", signature):
        return open_stata(path)
    if re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', signature):
        return open_json_lines(path)
    if re.match(rb'(\xef\xbb\xbf)?\s*\[\s*\{\s*"', signature):
        raise ValueError("The file is a JSON array; write JSON Lines, with one object a line.")
    return open_delimited(path, options, expected_names)


def _reject_sheet_option(options: ReadOptions) -> None:
    if options.sheet is not None:
        raise ValueError(f"The file is not a workbook, so --sheet {options.sheet} does not apply.")


def _read_signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def _decompress(path: Path, destination: Path) -> Path:
    """Return `destination` with the expanded contents, or `path` if a reader takes it as it is."""
    signature = _read_signature(path)
    size_limit = max(MAX_EXPANDED_BYTES, MAX_EXPANSION_RATIO * path.stat().st_size)
    open_stream = next((f for key, f in DECOMPRESSORS.items() if re.match(key, signature)), None)
    try:
        if signature.startswith(ZIP_SIGNATURE):
            with zipfile.ZipFile(path) as archive:
                _check_expanded_size(sum(m.file_size for m in archive.infolist()), size_limit)
                if not (member := _find_archive_member(archive)):
                    return path
                with archive.open(member) as stream:
                    return _copy_stream(stream, destination, size_limit)
        if open_stream is None:
            return path
        with open_stream(path) as stream:
            return _copy_stream(stream, destination, size_limit)
    except (
        OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile
    ) as error:  # fmt: skip
        raise ValueError(f"The file cannot be decompressed: {error}.") from None


def _find_archive_member(archive: zipfile.ZipFile) -> str | None:
    """Return the name of the only file in `archive`, or None if it is a workbook."""
    names = [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]
    if {"[Content_Types].xml", "mimetype"} & set(names):
        return None
    if len(names) != 1:
        raise ValueError(f"The zip archive holds {len(names)} files; extract the one to read.")
    return names[0]


def _copy_stream(stream: BinaryStream, destination: Path, size_limit: int) -> Path:
    with destination.open("wb") as file:
        while block := stream.read(2**20):
            _check_expanded_size(file.tell() + len(block), size_limit)
            file.write(block)
    return destination


def _check_expanded_size(size: int, size_limit: int) -> None:
    if size > size_limit:
        raise ValueError(
            f"The file expands to more than {MAX_EXPANDED_BYTES // 2**20} MiB and "
            f"{MAX_EXPANSION_RATIO} times its size. Decompress it first, or save it as CSV."
        )
