"""Find the table in a file's text: it starts at the line that names the formula's columns."""

import io
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from osculate.fitting.grammar import normalized

MOST_PREAMBLE = 1000  # Lines above the header.
SEPARATORS = ",;\t|"
SPREADSHEET_ERRORS = r"#(?:N/A|[A-Z/0]+[!?])"  # Cells, though they start like comments.
NUMBERS_ONLY = re.compile(r'[\s,;|"]*(?:[-+]?\.?\d[\d.]*+(?:[eE][-+]?\d+)?(?:[\s,;|"]+|$)){2,}')


class Source(NamedTuple):
    """The table's lines, with comments left empty so that every line keeps its number."""

    name: str
    text: str
    first_line: int
    notes: list[str]


def read_source(given: Namespace, response: str, names: Sequence[str]) -> Source:
    """`response` is sure to be a column. Others of the formula's `names` may be."""
    name = "standard input" if given.file == "-" else given.file
    lines = _decoded(given.file, name, given.encoding).split("\n", given.skip + MOST_PREAMBLE)
    if not any(map(str.strip, lines)):
        raise ValueError(f"{name} is empty.")
    top = given.skip
    if not given.columns:
        top += _header(lines[top : top + MOST_PREAMBLE], name, response, names, given.comment)
        lines[top] = lines[top].strip(" ").removeprefix(given.comment).lstrip(" ")
    for k in range(given.skip, top):
        if NUMBERS_ONLY.fullmatch(lines[k][:200]):
            raise ValueError(
                f"{name}, line {k + 1}: there are numbers above the header, which is line "
                f"{top + 1}. Pass --skip {top} to leave them out."
            )
    text, notes = "\n".join(["", *lines[top:], ""]), []
    if given.comment and given.comment in text:
        comment = re.compile(rf"\n *(?!{SPREADSHEET_ERRORS}){re.escape(given.comment)}.*")
        if first := comment.search(text):
            line = top + 1 + text.count("\n", 0, first.start())
            text, count = comment.subn("\n", text)
            notes.append(
                f"Left out {count:,} comment line{'s' * (count > 1)}, the first at line {line}. "
                "If they are data, pass --comment ''."
            )
    return Source(name, re.sub(rf'\n[ "{SEPARATORS}]+(?=\n)', "\n", text)[1:], top + 1, notes)


def _decoded(file: str, name: str, encoding: str) -> str:
    raw = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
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


def _header(lines: list[str], file: str, response: str, names: Sequence[str], mark: str) -> int:
    """Return the index of the line whose cells hold the most names. It may be a comment."""
    fields, words = (
        {name: _cell(name, edges) for name in (response, *names)}
        for edges in (SEPARATORS, SEPARATORS + " ")
    )

    def merit(k: int) -> tuple[int, bool, int]:
        whole = normalized(lines[k][:100_000])
        line = whole.removeprefix(mark).strip()
        spaced = not any(separator in line for separator in SEPARATORS)
        patterns = words if spaced else fields
        if not patterns[response].search(line):
            return 0, False, 0
        count = sum(bool(pattern.search(line)) for pattern in patterns.values())
        # Of lines with spaces, the header is the one below any title that uses the same words.
        return count + 1000 * (not spaced and line == whole), line == whole, k if spaced else -k

    best = max(range(len(lines)), key=merit, default=0)
    if not (lines and merit(best)[0]):
        shown = [line.strip()[:80] for line in lines if line.strip()]
        start = " / ".join(map(repr, shown[:3])) or "nothing"
        raise ValueError(
            f"{file} has no column {response!r}: it starts with {start}. If it has no header, "
            "name its columns, as in --columns x,y."
        )
    return best


def _cell(name: str, edges: str) -> re.Pattern[str]:
    """Case is ignored here, so that a mistake in it gets its own message later."""
    spelled = re.escape(name).replace('"', '"+')
    return re.compile(rf'(?:^|[{edges}])\s{{0,99}}"? ?{spelled} ?"?\s{{0,99}}(?:$|[{edges}])', re.I)
