"""How a row is split into cells. Python's `csv` decides, and DuckDB gets only plain rows.

A row is plain if it lies on one line, and each quotation mark opens a cell, closes one, or is
doubled inside one (RFC 4180). The two parsers agree on such rows, and on few others.
"""

import csv
import re
from collections.abc import Iterable, Iterator

SEPARATORS = "\t;|,"
LINE_BREAK = "\u2028"  # Stands for a line break inside a cell, so that a row is one line.


def _reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    csv.field_size_limit(2**31 - 1)  # An open quote makes one cell of the rest of the file.
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _tabs_as_padding(line: str, delimiter: str) -> str:
    """`csv` skips only spaces before a cell."""
    if delimiter == " ":
        return line.replace("\t", " ").strip(" ")
    if delimiter == "\t" or "\t" not in line:
        return line
    return re.sub(rf'(^|{re.escape(delimiter)}) *\t[ \t]*"', r'\1 "', line)


def split(line: str, delimiter: str) -> list[str]:
    cells = next(_reader([_tabs_as_padding(line, delimiter)], delimiter))
    return [cell.strip().removeprefix("\ufeff") for cell in cells]


def is_plain(text: str, delimiter: str) -> bool:
    """`text` starts and ends with a line break."""
    if '"' not in text:
        return True
    if delimiter == " ":  # Runs of blanks are about to be shortened, which must spare the cells.
        start, inside, edge = r"(?<=[ \t\n])", r'(?:[^"\n\t ]++| (?! )|"")*+', r" \t\n"
    else:
        edge = re.escape(delimiter) + r"\n"
        start, inside = rf"(?:(?<=[{edge}])|(?<=[{edge}] ))", r'(?:[^"\n]++|"")*+'
    return bool(re.fullmatch(rf'(?:[^"]*+{start}"{inside}"(?=[{edge}]))*+[^"]*+', text))


def single_spaced(text: str) -> str:
    """Aligned columns are parted by runs of blanks, which count as one."""
    return re.sub(r"[ \t]+", " ", text).replace("\n ", "\n").replace(" \n", "\n")


def take_row(first: str, below: Iterator[str], delimiter: str) -> list[str]:
    """Split the row that starts at `first`. A quoted line break draws lines from `below`."""

    def lines() -> Iterator[str]:
        yield _tabs_as_padding(first, delimiter) + "\n"
        for line in below:
            yield _tabs_as_padding(line, delimiter) + "\n"

    return next(_reader(lines(), delimiter), [])


def plain_row(cells: list[str], delimiter: str) -> str:
    quoted = ('"' + cell.replace('"', '""').replace("\n", LINE_BREAK) + '"' for cell in cells)
    return delimiter.join(quoted)
