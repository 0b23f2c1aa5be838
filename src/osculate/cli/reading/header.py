"""Find the header, which is the line that names the formula's columns, and by it the delimiter."""

import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from osculate.cli.reading.cells import is_number, width
from osculate.cli.reading.quoting import SEPARATORS, split
from osculate.cli.settings import entries
from osculate.formula.grammar import normalized

MOST_PREAMBLE = 1000  # Lines above the header.
SAMPLE_ROWS = 50  # Enough to get past rows of units, and past a few gaps in the data.
FITTING_SHARE = 1 / 3  # Of the sampled rows, since half may lie in a preamble.
LONGEST_SAMPLE = 100_000  # Characters of a line that are looked at.
DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
NUMBERS_ONLY = re.compile(r'[\s,;|"]*(?:[-+]?\.?\d[\d.]*+(?:[eE][-+]?\d+)?(?:[\s,;|"]+|$)){2,}')


class Header(NamedTuple):
    """A line that names the response when it is split at `delimiter`."""

    index_in_file: int
    text: str
    delimiter: str
    is_comment: bool
    names_found: int
    first_data: int | None  # The index of the next line with a number below the response.

    @property
    def heads_table(self) -> bool:
        """The response alone is also named by lines of keys and values."""
        return self.first_data is not None and self.names_found > 1

    @property
    def rank(self) -> tuple[bool, bool, int, bool]:
        # Titles and comments use the formula's names too, but as words between spaces.
        delimited = self.delimiter != " " and not self.is_comment
        return self.heads_table, delimited, self.names_found, not self.is_comment

    def has_data_above(self, index: int) -> bool:
        return self.first_data is not None and self.first_data < index


def find_header(
    lines: list[str], file: str, response: str, names: Sequence[str], given: Namespace
) -> Header:
    limit = given.skip + MOST_PREAMBLE
    found = list(_headers(lines, range(given.skip, limit), response, names, given))
    if not any(header.heads_table for header in found):
        every = "\n".join(lines).split("\n")
        for late in _headers(every, range(limit, len(every)), response, names, given):
            if late.heads_table:
                raise ValueError(
                    f"{file}, line {late.index_in_file + 1}: the header is not among the first "
                    f"{MOST_PREAMBLE:,} lines. Pass --skip {late.index_in_file}."
                )
    if not found:
        shown = [line.strip()[:80] for line in lines[given.skip : limit] if line.strip()]
        start = " / ".join(map(repr, shown[:3])) or "nothing"
        raise ValueError(
            f"{file} has no column {response!r}: it starts with {start}. If it has no header, "
            "name its columns, as in --columns x,y, and leave out any preamble with --skip N."
        )
    best = found[0]
    for header in found[1:]:
        # Of equals, the header is the one below any title, and above any second table.
        replaces_title = header.rank == best.rank and not best.has_data_above(header.index_in_file)
        if header.rank > best.rank or replaces_title:
            best = header
    _require_no_data_above(best, found, lines, file, given.skip)
    return best


def _require_no_data_above(
    best: Header, found: list[Header], lines: list[str], file: str, skip: int
) -> None:
    top = best.index_in_file
    for other in found:
        if other.heads_table and other.has_data_above(top):
            raise ValueError(
                f"{file}, lines {other.index_in_file + 1} and {top + 1}: two tables have the "
                f"formula's columns. Pass --last-line {top} for the first, or --skip {top}."
            )
    for k in range(skip, top):
        if NUMBERS_ONLY.fullmatch(lines[k][:200]):
            raise ValueError(
                f"{file}, line {k + 1}: there are numbers above the header, which is line "
                f"{top + 1}. Pass --skip {top} to leave them out."
            )


def _headers(
    lines: list[str], among: range, response: str, names: Sequence[str], given: Namespace
) -> Iterator[Header]:
    """Case is ignored here, so that a mistake in it gets its own message later."""
    response, wanted = response.casefold(), {name.casefold() for name in names}
    for k in range(among.start, min(among.stop, len(lines))):
        line = lines[k].strip(" ")
        if response.replace('"', "") not in normalized(line).casefold().replace('"', ""):
            continue
        text = line.removeprefix(given.comment).lstrip(" ")
        readings = []
        for delimiter in _delimiters(given):
            cells = [normalized(cell).casefold() for cell in split(text, delimiter)]
            if response in cells:
                data = _first_data(_sample(lines, k + 1, given), delimiter, cells, response)
                count = len(wanted.intersection(cells))
                readings.append(Header(k, text, delimiter, text != line, count, data))
        if readings:
            yield max(readings, key=lambda header: header.rank)


def _first_data(
    sample: Iterator[tuple[int, str]], delimiter: str, header: list[str], response: str
) -> int | None:
    column = header.index(response)
    for k, line in sample:
        cells = split(line, delimiter)
        if delimiter == " " and len(cells) != len(header):
            continue
        # A comment mark may stand in the header's first cell, over no column.
        shifted = not header[0] and len(cells) == len(header) - 1
        if column - shifted < len(cells) and is_number(cells[column - shifted]):
            return k
    return None


def delimiter_without_header(lines: list[str], given: Namespace) -> str:
    """Choose the delimiter that gives one cell for each name in --columns."""
    count = len(entries([given.columns]))
    # Rows from further down too, in case a preamble has not been skipped.
    starts = given.skip, max(given.skip, len(lines) - SAMPLE_ROWS)
    sample = [line for start in starts for _, line in _sample(lines, start, given)]

    def rank(delimiter: str) -> tuple[bool, bool, int]:
        # A mark that the options give to numbers parts no digits, and tabs outrank spaces.
        is_numeric = delimiter in (given.decimal, given.thousands)
        clash = re.compile(rf"\d{re.escape(delimiter)}\d")
        ruled_out = is_numeric and any('"' not in line and clash.search(line) for line in sample)
        ruled_out |= delimiter == " " and all("\t" in line.strip() for line in sample)
        rows = [split(line, delimiter) for line in sample]
        numbers = [sum(map(is_number, row)) for row in rows]
        whole = [count in (len(row), width(row)) for row in rows]
        fitting = sum(fits and n > 0 for fits, n in zip(whole, numbers, strict=True))
        return not ruled_out, fitting > FITTING_SHARE * len(rows), sum(numbers)

    return max(_delimiters(given), key=rank)


def _delimiters(given: Namespace) -> str:
    """In order of preference: commas and spaces also occur inside cells."""
    if given.delimiter is None:
        return SEPARATORS + " "
    delimiter: str = DELIMITER_NAMES.get(given.delimiter, given.delimiter)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError("--delimiter needs one character, 'tab' or 'space'.")
    return delimiter


def _sample(lines: list[str], start: int, given: Namespace) -> Iterator[tuple[int, str]]:
    below = ((k, lines[k][:LONGEST_SAMPLE].partition("\n")[0]) for k in range(start, len(lines)))
    marks = (given.comment,) if given.comment else ()
    filled = ((k, line) for k, line in below if line.strip(SEPARATORS + " "))
    return islice((row for row in filled if not row[1].lstrip().startswith(marks)), SAMPLE_ROWS)
