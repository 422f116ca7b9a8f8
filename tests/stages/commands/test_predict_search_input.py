"""The rows that `stillhouse predict` reads for a retrieval model."""

import os
from pathlib import Path

import pytest

from stages.commands.predict_input import InputRow, read_input_rows
from stages.tasks import create_task_kind

RECORDS = b'{"_id": "a", "title": "Owls", "text": "hunt mice"}\n{"_id": "b", "text": "figs"}\n'


def read_rows(path: Path, file_format: str | None, encodes_documents: bool, kept_column: str | int) -> list[InputRow]:
    kind = create_task_kind({"kind": "retrieval", "label": None, "encodes_documents": encodes_documents})
    return list(read_input_rows(kind, path, file_format, False, None, [kept_column]))


@pytest.mark.parametrize(("encodes_documents", "expected_text"), [(False, "hunt mice"), (True, "Owls hunt mice")])
def test_every_row_of_a_pipe_is_read(encodes_documents: bool, expected_text: str) -> None:
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor, "rb"):
        with open(write_descriptor, "wb") as writer:
            writer.write(RECORDS)
        rows = read_rows(Path(f"/dev/fd/{read_descriptor}"), "jsonl", encodes_documents, "_id")
    assert [row.texts for row in rows] == [(expected_text,), ("figs",)]


@pytest.mark.parametrize("encodes_documents", [False, True])
def test_id_of_a_file_without_a_header_can_be_kept(tmp_path: Path, encodes_documents: bool) -> None:
    path = tmp_path / "texts.tsv"
    path.write_text("7\thunt mice\n")
    (row,) = read_rows(path, None, encodes_documents, 0)
    assert row.texts == ("hunt mice",)
    assert list(row.kept_values) == ["7"]
