"""From a file to the text of its table, from the header down."""

import io
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from osculate.cli.reading.header import MOST_PREAMBLE, delimiter_without_header, find_header
from osculate.cli.streams import read_input


class Source(NamedTuple):
    name: str
    text: str
    first_line: int
    delimiter: str
    header_is_comment: bool


def read_source(given: Namespace, response: str, names: Sequence[str]) -> Source:
    """`response` is sure to be a column. Others of the formula's `names` may be."""
    if given.skip < 0:
        raise ValueError("--skip needs a number of lines, 0 or more.")
    if given.last_line is not None and given.last_line <= given.skip:
        raise ValueError(f"--last-line needs the number of a line, {given.skip + 1} or more.")
    name = "standard input" if given.file == "-" else given.file
    text = _decoded(given.file, name, given.encoding)
    if not text or text.isspace():
        raise ValueError(f"{name} is empty.")
    if given.last_line is not None:
        text = "\n".join(text.split("\n", given.last_line)[: given.last_line])
    # The last entry holds the rest of the file, which a clean read never splits.
    lines = text.split("\n", given.skip + 2 * MOST_PREAMBLE)
    if given.columns:
        top, delimiter, is_comment = given.skip, delimiter_without_header(lines, given), False
    else:
        header = find_header(lines, name, response, names, given)
        top, delimiter, is_comment = header.index_in_file, header.delimiter, header.is_comment
        lines[top] = header.text
    return Source(name, "\n".join([*lines[top:], ""]), top + 1, delimiter, is_comment)


def _decoded(file: str, name: str, encoding: str) -> str:
    raw = read_input() if file == "-" else Path(file).read_bytes()
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), encoding).read()
    except LookupError:
        raise ValueError(f"--encoding: there is no text encoding {encoding!r}.") from None
    except UnicodeDecodeError as error:
        line, byte = raw.count(b"\n", 0, error.start) + 1, error.object[error.start]
        raise ValueError(
            f"{name}, line {line}: byte {byte:#04x} is not {encoding} text. Name the file's "
            "encoding, as in --encoding cp1252 or --encoding utf-16, or save it as CSV."
        ) from None
    if "\0" in text[:4]:
        raise ValueError(
            f"{name} is not {encoding} text. Try --encoding utf-16, or save it as CSV."
        )
    return text.removeprefix("\ufeff")
