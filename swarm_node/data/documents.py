"""Read documents from text, JSON Lines, CSV, Parquet and hub data sets, in flat memory."""

import csv
import io
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple

from swarm_node.data.sources import expand, format_of, is_plain_file, open_bytes, require
from swarm_node.errors import UserError

PIECE_CHARACTERS = 1 << 16
MAX_RECORD_CHARACTERS = 1 << 26

_UNREAD_FORMATS = {".zip", ".tar", ".tgz", ".zst", ".7z", ".arrow", ".xlsx", ".xls", ".docx", ".pdf"}
_FORMATS_HINT = "Give text, JSON Lines, CSV or Parquet, plain or as .gz, .bz2 or .xz."
# Tokenizers start a word at its leading space, so a cut there changes no token.
_LAST_WORD_END = re.compile(r".*\S(?= \S)", re.DOTALL)
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Piece(NamedTuple):
    """A bounded part of a document."""

    text: str
    ends_document: bool


def read_documents(source: str, text_field: str = "text") -> Iterator[str]:
    """The documents of a path, glob, URL or `hf:` data set. A long one comes in several parts. Raises UserError."""
    return (piece.text for piece in read_pieces(source, text_field))


def read_pieces(source: str, text_field: str = "text") -> Iterator[Piece]:
    """Like `read_documents`, and says where each document ends."""
    found = False
    with _explained(source):
        files = expand(source)
    for file in files:
        with _explained(file):
            for piece in _read_file(file, text_field):
                found = True
                yield piece
    if not found:
        raise UserError(f"{source} is empty: it holds no text. Give a file with text in it.")


def split_document(text: str) -> Iterator[Piece]:
    start = 0
    while len(text) - start > PIECE_CHARACTERS:
        end = start + _cut(text[start : start + PIECE_CHARACTERS])
        yield Piece(text[start:end], False)
        start = end
    yield Piece(text[start:], True)


def _cut(text: str) -> int:
    """A place in the second half of `text` to end a piece."""
    word = _LAST_WORD_END.match(text, len(text) // 2)
    return word.end() if word else text.rfind("\n", len(text) // 2, -1) + 1 or len(text) - 1


@contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise UserError(f"{source} is not UTF-8 text: it has the byte {byte:#04x}. Save it as UTF-8.") from None
    except IsADirectoryError:
        raise UserError(f"{source} is a folder. Name its files with a glob, such as {source}/*.txt.") from None
    except FileNotFoundError as error:
        cause = f" ({_first_line(error.__cause__)})" if error.__cause__ else ""
        raise UserError(f"Cannot find the data {source}{cause}. Check the path or address.") from None
    except Exception as error:  # decompressors, pyarrow, fsspec's back ends and datasets share no base class
        remedy = "Check that it is whole, readable, and what its name says."
        raise UserError(f"Cannot read {source}: {_first_line(error)}. {remedy}") from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:300] or type(error).__name__


def _read_file(source: str, field: str) -> Iterator[Piece]:
    extension = format_of(source)
    if source.startswith("hf:") and not source.startswith("hf://"):
        values = _read_dataset(source, field)
    elif extension in {".jsonl", ".ndjson", ".json"}:
        values = _read_json_lines(source, field)
    elif extension in {".csv", ".tsv"}:
        values = _read_csv(source, field, "\t" if extension == ".tsv" else ",;\t")
    elif extension in {".parquet", ".pq"}:
        values = _read_parquet(source, field)
    elif extension in _UNREAD_FORMATS:
        raise UserError(f"{source} is a {extension} file, which cannot be read. {_FORMATS_HINT}")
    else:
        yield from _read_text(source)
        return
    for place, value in values:
        if value is not None and not isinstance(value, str):
            remedy = "Set data.text_field to a field of strings."
            raise UserError(f"{source}, {place}: {field!r} holds {type(value).__name__}, not text. {remedy}")
        if value and not value.isspace():
            yield from split_document(value.replace("\r\n", "\n"))


@contextmanager
def _open_text(source: str) -> Iterator[IO[str]]:
    with open_bytes(source) as stream, io.TextIOWrapper(stream, encoding="utf-8-sig") as text:
        yield text


def _read_text(source: str) -> Iterator[Piece]:
    """One document, without the blank lines around it, and ending in one newline."""
    with _open_text(source) as file:
        held = _LEADING_BLANK_LINES.sub("", file.read(PIECE_CHARACTERS))
        started = False
        while more := file.read(PIECE_CHARACTERS):
            end = _cut(held) if held else 0
            if end:
                started = True
                yield Piece(held[:end], False)
            held = held[end:] + more
        if started or held.strip():
            yield Piece(held.rstrip() + "\n", True)


def _lines(file: IO[str], source: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS), ""), 1):
        if len(line) == MAX_RECORD_CHARACTERS:
            raise UserError(f"{source}, line {number}: the line is too long. Put one document on each line.")
        yield line


def _match_field(names: Iterable[str], field: str) -> str | None:
    names = list(names)
    if field in names:
        return field
    return next((name for name in names if name.strip().lower() == field.lower()), None)


def _find_field(names: Iterable[str], field: str, place: str) -> str:
    names = list(names)
    if (name := _match_field(names, field)) is None:
        known = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
        raise UserError(f"{place} has no field {field!r}. Set data.text_field to one of its fields: {known}.")
    return name


def _read_json_lines(source: str, field: str) -> Iterator[tuple[str, Any]]:
    with _open_text(source) as file:
        for number, line in enumerate(_lines(file, source), 1):
            if line.isspace():
                continue
            place = f"{source}, line {number}"
            remedy = f'Put one object on each line, like {{"{field}": "..."}}.'
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                raise UserError(f"{place}: broken JSON ({error.msg}: column {error.colno}). {remedy}") from None
            if not isinstance(record, dict):
                raise UserError(f"{place}: not a JSON object. {remedy}")
            value = record[_find_field(record, field, place)]
            if isinstance(value, str) and _SURROGATE.search(value):
                raise UserError(f"{place}: a \\u escape is half of a character. Fix or remove the line.")
            yield f"line {number}", value


def _read_csv(source: str, field: str, delimiters: str) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    with _open_text(source) as file:
        lines = _lines(file, source)
        first = next(((number, line) for number, line in enumerate(lines) if line.strip(',;"\t \n')), None)
        if first is None:
            return
        skipped, header = first
        # The delimiter is the one under which the header has the text field.
        headers = {mark: next(csv.reader([header], delimiter=mark, skipinitialspace=True)) for mark in delimiters}
        delimiter = max(headers, key=lambda mark: (bool(_match_field(headers[mark], field)), len(headers[mark])))
        names = headers[delimiter]
        try:
            column = names.index(_find_field(names, field, f"The header of {source}, line {skipped + 1},"))
        except UserError as error:
            raise UserError(f"{error} If the column names come later, delete the lines above them.") from None
        padded = f"{delimiter} " in header
        rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=padded)
        remedy = f'Put double quotes around text that holds {delimiter!r}, a quote or a newline, and write " as "".'
        while True:
            place = f"line {skipped + rows.line_num + 2}"
            try:
                row = next(rows, None)
            except csv.Error as error:
                raise UserError(f"{source}, {place}: broken CSV ({error}). {remedy}") from None
            if row is None:
                return
            if not "".join(row).strip():
                continue
            if len(row) <= column or any(row[len(names) :]):
                raise UserError(f"{source}, {place}: {len(row)} fields under a header of {len(names)}. {remedy}")
            yield place, row[column]


def _read_parquet(source: str, field: str) -> Iterator[tuple[str, Any]]:
    parquet = require("pyarrow.parquet", source)
    with ExitStack() as stack:
        file = stack.enter_context(open_bytes(source))
        if not is_plain_file(source):  # Parquet's index is at its end, and a stream cannot seek
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            file = copy
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        name = _find_field(table.schema_arrow.names, field, source)
        batches = table.iter_batches(batch_size=256, columns=[name], use_threads=False)
        values = itertools.chain.from_iterable(batch.column(name).to_pylist() for batch in batches)
        for number, value in enumerate(values, 1):
            yield f"row {number}", value


def _read_dataset(source: str, field: str) -> Iterator[tuple[str, Any]]:
    """`hf:NAME[:SUBSET[:SPLIT]]`, streamed."""
    name, subset, split = [*source.split(":", 3)[1:], "", ""][:3]
    datasets = require("datasets", source)
    try:
        records = datasets.load_dataset(name, subset or None, split=split or "train", streaming=True)
    except (OSError, ValueError) as error:
        remedy = "Write hf:NAME:SUBSET:SPLIT; for a gated or private one, run `hf auth login` or set HF_TOKEN."
        raise UserError(f"Cannot open the data set {source}: {_first_line(error)}. {remedy}") from None
    for number, record in enumerate(records, 1):
        yield f"row {number}", record[_find_field(record, field, source)]
