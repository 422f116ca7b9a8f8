"""Utilities shared by all readers: decompression, validated text lines, the Row type and column lookup."""

import bz2
import difflib
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from typing_extensions import override

from stages.config import Column
from stages.core.errors import StillhouseError

MAX_LINE_CHARACTERS = 16 * 2**20
# Text compresses about 5 times, and rows that repeat a long prompt about 50 times.
MAX_COMPRESSION_RATIO = 200
DECOMPRESSION_ALLOWANCE_BYTES = 4 * 2**20  # Decompressed bytes that are exempt from MAX_COMPRESSION_RATIO.
DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}
INVALID_CHARACTER_PATTERN = re.compile("[\0\ud800-\udfff]")  # NUL, and the surrogates that replace invalid UTF-8.


class ColumnNotFoundError(StillhouseError):
    """A requested column or field is not in the file."""


class Row(NamedTuple):
    """The requested values of one input row.

    Attributes:
        line_number: The row's one-based position, in the file's `location_unit`.
        values: One per requested column: a string exactly as written, or nested lists and dictionaries of strings.
    """

    line_number: int
    values: tuple[Any, ...]


def get_format_extension(path: Path) -> str:
    """Return the lowercase file extension, ignoring a compression suffix: ".csv" for "a.CSV.gz"."""
    decompressed_name = re.sub(r"\.(gz|bz2)$", "", path.name.lower())
    return Path(decompressed_name).suffix


def check_compression_ratio(path: Path, compressed_bytes: int, decompressed_bytes: int, remedy: str) -> None:
    """Raise StillhouseError if the sizes indicate a decompression bomb. `remedy` ends the error message."""
    if decompressed_bytes > DECOMPRESSION_ALLOWANCE_BYTES + MAX_COMPRESSION_RATIO * compressed_bytes:
        raise StillhouseError(
            f"{path} decompresses to over {MAX_COMPRESSION_RATIO} times its size, so it is corrupt or very repetitive. "
            f"If that is intended, {remedy}."
        )


class DecompressingReader(io.RawIOBase):
    """A stream of decompressed bytes. It checks the compression ratio on every read, to reject a bomb early."""

    def __init__(self, path: Path, compressed_file: BinaryIO) -> None:
        self.path = path
        self.compressed_file = compressed_file
        self.stream = DECOMPRESSORS[path.suffix.lower()](compressed_file)

    @override
    def readable(self) -> bool:
        return True

    @override
    def readinto(self, buffer: Any) -> int:
        try:
            byte_count: int = self.stream.readinto(memoryview(buffer)[: 2**20])
        except (OSError, EOFError, zlib.error) as error:
            if getattr(error, "errno", None):  # An I/O error, as opposed to invalid data.
                raise
            compression = "gzip" if isinstance(self.stream, gzip.GzipFile) else "bzip2"
            raise StillhouseError(
                f"{self.path} is not a valid {compression} file ({error}). Compress or copy it again."
            ) from error
        check_compression_ratio(self.path, self.compressed_file.tell(), self.stream.tell(), "decompress it first")
        return byte_count


@contextmanager
def open_text_file(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    """Open a possibly compressed UTF-8 file. A byte order mark is skipped, and invalid bytes become surrogates."""
    with path.open("rb") as raw_file:
        binary_stream: BinaryIO = raw_file
        if path.suffix.lower() in DECOMPRESSORS:
            binary_stream = io.BufferedReader(DecompressingReader(path, raw_file), 2**16)
        with io.TextIOWrapper(binary_stream, "utf-8-sig", "surrogateescape", newline) as file:
            yield file


def create_encoding_error(path: Path, line_number: int) -> StillhouseError:
    """Return the error for a line that contains NUL or invalid UTF-8."""
    return StillhouseError(f"{path}, line {line_number}: this is not UTF-8 text. Save the file as UTF-8.")


def create_empty_file_error(file: object) -> StillhouseError:
    """Return the error for a path or a DataFile that has no rows."""
    return StillhouseError(f"{file} is empty. Provide a file with at least one row.")


def read_lines(path: Path, newline: str | None = None) -> Iterator[str]:
    """Yield the lines of a text file, and raise StillhouseError at one that is too long or not UTF-8."""
    with open_text_file(path, newline) as file:
        lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
        for line_number, line in enumerate(lines, 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise StillhouseError(
                    f"{path}, line {line_number}: over {MAX_LINE_CHARACTERS:,} characters. Split the line."
                )
            if "\0" in line or (not line.isascii() and INVALID_CHARACTER_PATTERN.search(line)):
                raise create_encoding_error(path, line_number)
            yield line


def read_first_line(path: Path) -> str:
    """Return the first non-blank line of a text file, or "" if it has none."""
    return next(filter(str.strip, read_lines(path)), "")


def normalize_name(name: object) -> str:
    """Return `name` case-folded, with each run of whitespace, underscores and hyphens replaced by one space."""
    return re.sub(r"[\s_-]+", " ", str(name)).strip().casefold()


def find_column_index(column: Column, names: Sequence[str], location: str) -> int:
    """Return the index of `column` in `names`. An exact match takes precedence over a normalized one.

    Raises:
        ColumnNotFoundError: No name matches. The message starts with `location`.
        StillhouseError: Several names match.
    """
    indices = [index for index, name in enumerate(names) if name == column]
    if not indices:
        indices = [index for index, name in enumerate(names) if normalize_name(name) == normalize_name(column)]
    if len(indices) == 1:
        return indices[0]
    if indices:
        raise StillhouseError(f"{location}: {len(indices)} columns are called `{column}`. Rename all but one.")

    remedy = "Name one of them, use indices if there is no header, or set `format: text`."
    close_matches = difflib.get_close_matches(str(column), names, 1)
    if close_matches:
        remedy = f"Did you mean `{close_matches[0]}`?"
    name_list = ", ".join(name[:40] for name in names[:20])
    raise ColumnNotFoundError(f"{location}: there is no column `{column}`. The columns are: {name_list}. {remedy}")
