"""Unlabelled corpora: plain text, tables, WikiExtractor output and TFRecords of token IDs."""

import html
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stages.core.errors import StillhouseError
from stages.data.readers.data_file import DataFile, has_table_extension
from stages.data.readers.lines import DecompressingReader, read_first_line, read_lines
from stages.data.sequences import Array

_TFRECORD_NAME_PATTERN = re.compile(r"\.tf_?records?\b", re.IGNORECASE)
_WIKI_DOCUMENT_PATTERN = re.compile(r'<doc id=.*?title="(.*)">')
_WIKI_JSON_PATTERN = re.compile(r'\{"id": .*"text": ')
# What the tfrecord package raises on a corrupt file, besides protobuf's DecodeError.
_TFRECORD_ERRORS = (RuntimeError, KeyError, TypeError, IndexError, OSError, EOFError, MemoryError, OverflowError)


def read_corpus(path: Path, fallback_column: str | None = None) -> Iterator[str]:
    """Return an iterator over the non-empty, stripped texts of one corpus file.

    Args:
        path: The file, or the directory of a Hugging Face dataset.
        fallback_column: The column to read from a table that has no `text` column.
    """
    if path.is_dir() or has_table_extension(path):
        return _read_table_texts(DataFile(path), fallback_column)
    # WikiExtractor's files have no extension, so both of its formats are detected by content.
    first_line = read_first_line(path)
    if _WIKI_DOCUMENT_PATTERN.match(first_line):
        return _read_wiki_paragraphs(path)
    if _WIKI_JSON_PATTERN.match(first_line):
        return _read_table_texts(DataFile(path, "jsonl"), fallback_column)
    return _read_stripped_lines(path)


def _read_stripped_lines(path: Path) -> Iterator[str]:
    return filter(None, map(str.strip, read_lines(path)))


def _read_table_texts(file: DataFile, fallback_column: str | None) -> Iterator[str]:
    if file.format == "conll":
        return (" ".join(row.values[0]) for row in file.read_rows(["tokens"]))
    for column in ("text", fallback_column):
        if column and file.has_columns([column]):
            return _read_text_column(file, column)
    raise StillhouseError(
        f"{file.path} has no column `{fallback_column or 'text'}`. Rename its text column, or save the texts as .txt."
    )


def _read_text_column(file: DataFile, column: str) -> Iterator[str]:
    for line_number, (text,) in file.read_rows([column]):
        if not isinstance(text, str):
            raise StillhouseError(
                f"{file.format_location(line_number)}: field `{column}` holds a list or an object. It must be a string."
            )
        if text.strip():
            yield text.strip()


def _read_wiki_paragraphs(path: Path) -> Iterator[str]:
    """Yield the lines inside `<doc>` elements, except the title that each one repeats on its first line."""
    pending_title = None
    for line in _read_stripped_lines(path):
        opening_tag = _WIKI_DOCUMENT_PATTERN.match(line)
        if opening_tag:
            pending_title = opening_tag[1]
            continue
        if line not in ("</doc>", pending_title):
            yield html.unescape(line)
        pending_title = None


def is_tfrecord(path: Path) -> bool:
    """Return whether the file's name has a TFRecord extension, which a shard suffix or `.gz` may follow."""
    return _TFRECORD_NAME_PATTERN.search(path.name) is not None


def _validate_compressed_file(path: Path) -> None:
    """Read `path` to its end, so that DecompressingReader raises if it is corrupt or a decompression bomb."""
    with path.open("rb") as compressed_file, DecompressingReader(path, compressed_file) as reader:
        while reader.read(2**20):
            pass


def read_tfrecord(path: Path, vocab_size: int, first_token_id: int, special_token_ids: Array) -> Iterator[Array]:
    """Yield the token IDs of each segment of each record, without special tokens.

    Args:
        path: A TFRecord file with the integer features `indices` and `segments`, optionally gzipped.
        vocab_size: The teacher's vocabulary size. A record with a token outside it is rejected.
        first_token_id: The teacher's start token. A record that starts with another one is rejected.
        special_token_ids: The tokens to remove.
    """
    try:
        from tfrecord.reader import tfrecord_loader
    except ImportError as error:
        raise StillhouseError(f"{path} holds TFRecords. Install stillhouse's `tfrecord` extra.") from error
    from google.protobuf.message import DecodeError

    compression = None
    if path.suffix.lower() == ".gz":
        compression = "gzip"
        _validate_compressed_file(path)  # `tfrecord_loader` decompresses the file itself, without a limit.
    records = tfrecord_loader(str(path), None, {"indices": "int", "segments": "int"}, compression_type=compression)
    record_number = 0
    try:
        for record_number, record in enumerate(records, 1):
            tokens = record["indices"]
            segment_ids = record["segments"]
            if tokens.min() < 0 or tokens.max() >= vocab_size or tokens[0] != first_token_id:
                raise StillhouseError(
                    f"{path}, record {record_number}: these are not the teacher's tokens. Use the raw text instead."
                )
            is_content = ~np.isin(tokens, special_token_ids)
            for segment_id in np.unique(segment_ids[is_content]):
                yield tokens[is_content & (segment_ids == segment_id)]
    except (DecodeError, *_TFRECORD_ERRORS) as error:
        raise StillhouseError(
            f"{path}, record {record_number + 1}: {error!r}. "
            "Provide complete TFRecords whose `indices` and `segments` are integers."
        ) from error
