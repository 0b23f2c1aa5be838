"""Read a table's columns through DuckDB, and name the place of any cell that is no number."""

import csv
import math
import re
from argparse import ArgumentParser, Namespace
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np

from osculate.cli.settings import entries
from osculate.cli.source import SEPARATORS, Source
from osculate.fitting.formula import require_column
from osculate.fitting.grammar import normalized
from osculate.linalg.space import Array

DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
SNIFF = """SELECT Delimiter FROM sniff_csv($path, quote = '"', escape = '"',
    comment = '', header = false, all_varchar = true, ignore_errors = true)"""
# Column names never reach SQL: cells are c0, c1 and so on, and the rest is bound as parameters.
ROWS = """read_csv($path, auto_detect = false, header = $header, delim = $delimiter, quote = '"',
    escape = '"', columns = $columns, null_padding = true, parallel = $parallel)"""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("reading the file").add_argument
    add("--decimal", choices=".,", default=".", metavar="MARK", help="'.' (default) or ','")
    add("--thousands", choices=[*",. '"], default="", metavar="MARK", help="between digit groups")
    add("--delimiter", metavar="MARK", help="a character, 'tab' or 'space' (default: detected)")
    add("--encoding", default="utf-8", metavar="NAME", help="such as cp1252 (default: utf-8)")
    add("--comment", default="#", metavar="MARK", help="starts a comment line (default: #)")
    add("--skip", type=int, default=0, metavar="N", help="leave out the first N lines")
    add("--columns", metavar="A,B", help="the names of the columns of a file with no header")
    add("--drop-bad-rows", action="store_true", help="leave out rows that lack a usable number")


class Table:
    """DuckDB reads a copy in `folder`, so a file's name is never taken for a pattern or a URL."""

    def __init__(self, source: Source, given: Namespace, folder: Path) -> None:
        import duckdb

        self.source, self.given, self.text = source, given, source.text
        self.database = duckdb.connect(config={"autoinstall_known_extensions": False})
        self.database.execute("SET enable_progress_bar = false")
        top = [match[0] for match in islice(re.finditer(".+", self.text), 100)]
        if not top:
            raise ValueError(f"{source.name} has no rows of data.")
        delimiter = DELIMITER_NAMES.get(given.delimiter, given.delimiter)
        if delimiter is not None and len(delimiter) != 1:
            raise ValueError("--delimiter needs one character, 'tab' or 'space'.")
        if delimiter == " " or not (delimiter or set(top[0]) & set(SEPARATORS)):
            delimiter, self.text = " ", _single_spaced(self.text)
        path = folder / "table.csv"
        path.write_text(self.text.lstrip("\n"), "utf-8", newline="")
        self.delimiter = delimiter or self._sniff(top, folder / "sample.csv")
        cells, *below = (cells for _, cells in islice(self._records(), 2))
        if below and not cells[0] and len(below[0]) == len(cells) - 1:
            del cells[0]  # A comment mark stood there, over no column.
        self.names = entries([given.columns]) if given.columns else list(map(normalized, cells))
        self.options = {
            "path": str(path),
            "header": not given.columns,
            "delimiter": self.delimiter,
            # One column more than the header has, to catch a row with a cell too many.
            "columns": {f"c{j}": "VARCHAR" for j in range(len(self.names) + 1)},
            "parallel": '"' not in self.text,  # A quoted line break needs a single reader.
        }

    def _sniff(self, lines: list[str], path: Path) -> str:
        """Ask for the delimiter of the first lines. One open quote among them would hide it."""
        path.write_text("\n".join(one for one in lines if one.count('"') % 2 == 0), "utf-8")
        return self.database.execute(SNIFF, {"path": str(path)}).fetchone()[0]  # type: ignore[index]

    def _fetch(self, query: str, parameters: dict[str, Any]) -> Any:
        import duckdb

        try:
            return self.database.execute(query, parameters).fetchnumpy().values()
        except duckdb.InvalidInputException as error:
            self._require_whole_rows()
            reason = " ".join(str(error).split("Possible")[0].split())[:300]
            raise ValueError(f"{self.source.name} cannot be read as a table: {reason}") from None

    def _index(self, name: str) -> int:
        self.require_columns([name])
        return self.names.index(name)

    def require_columns(self, names: list[str]) -> None:
        for name in names:
            require_column(name, list(filter(None, self.names)))
            if self.names.count(name) > 1:
                raise ValueError(f"{self.source.name} has two columns named {name!r}: rename one.")

    def read(self, numeric: list[str], label: str | None) -> tuple[dict[str, Array], Any]:
        """Return columns of numbers, with NaN where a cell holds none, and a column of text."""
        decimal, thousands = self.given.decimal, self.given.thousands
        if decimal == thousands:
            raise ValueError("--thousands and --decimal must differ.")
        # With a decimal comma, a point makes a cell unreadable rather than 1,000 times too small.
        marks = {"−": "-", ".": "?", decimal: "."} | ({thousands: ""} if thousands else {})
        cell = "c{}"
        parameters = dict(self.options)
        for k, (old, new) in enumerate(sorted(marks.items(), key=lambda pair: pair[1] == ".")):
            if old != new:
                cell = f"replace({cell}, $old{k}, $new{k})"
                parameters |= {f"old{k}": old, f"new{k}": new}
        cells = [cell.format(self._index(name)) for name in numeric]
        wanted = [f"coalesce(TRY_CAST({one} AS DOUBLE), 'NaN'::DOUBLE)" for one in cells]
        short = f"c{len(self.names) - 1} IS NULL" if self.delimiter == " " else "false"
        wanted.append(f"{short} OR coalesce(trim(c{len(self.names)}), '') <> ''")
        wanted.append("false" if label is None else f"coalesce(trim(c{self._index(label)}), '')")
        listed = ", ".join(f"{one} AS r{k}" for k, one in enumerate(wanted))
        *columns, extra, labels = self._fetch(f"SELECT {listed} FROM {ROWS}", parameters)
        lines = len(extra) + (not self.given.columns)
        if extra.any() or ('"' in self.text and lines != len(re.findall(".+", self.text))):
            self._require_whole_rows()
        if not len(extra):
            advice = " Its lines are comments: pass --comment ''." if self.source.notes else ""
            raise ValueError(f"{self.source.name} has no rows of data.{advice}")
        return dict(zip(numeric, columns, strict=True)), None if label is None else labels

    def _records(self) -> Any:
        """Yield each row with the number of its line, which DuckDB does not give."""
        csv.field_size_limit(2**31 - 1)  # An open quote makes one cell of the rest of the file.
        lines = (match[0] for match in re.finditer(".*\n", self.text))
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        line = self.source.first_line
        for cells in reader:
            if cells:
                yield line, cells
            line = self.source.first_line + reader.line_num

    def _require_whole_rows(self) -> None:
        """Refuse a row with the wrong cells, or one whose stray quote swallows the rows below."""
        width = len(self.names)
        for line, cells in self._records():
            place = f"{self.source.name}, line {line}"
            below = (part for cell in cells for part in cell.split("\n")[1:])
            if any(part.count(self.delimiter) >= max(width - 1, 1) for part in below):
                raise ValueError(f"{place}: a quotation mark is not closed on its row.")
            # Between spaces there is no telling which cell is the missing one.
            short = self.delimiter == " " and len(cells) < width
            if short or len(cells) > width + 1 or "".join(cells[width:]).strip():
                raise ValueError(
                    f"{place}: there are {len(cells)} cells for {width} columns. Quote cells that "
                    f"hold {self.delimiter!r}, or pass the right --delimiter."
                )

    def locate(self, row: int) -> tuple[int, dict[str, str]]:
        """Return the line of a row of data, and its cells by name."""
        line, cells = next(islice(self._records(), row + (not self.given.columns), None))
        return line, dict(zip(self.names, map(str.strip, cells), strict=False))

    def require(self, good: Any, column: str, need: str | None = None) -> None:
        """Refuse the first row that is not `good`. By default the column needs a number."""
        if good.all():
            return
        line, cells = self.locate(int(np.argmin(good)))
        cell, others = cells.get(column, ""), int(np.count_nonzero(~good)) - 1
        found = f"has {cell[:40]!r}, not {need or 'a finite number'}" if cell else "is empty"
        more = f" ({others:,} more row{'s' * (others > 1)} too)" if others else ""
        raise ValueError(
            f"{self.source.name}, line {line}: column {column!r} {found}{more}. "
            "Correct the file, or pass --drop-bad-rows to leave out such rows."
        )

    def require_notation(self, good: Any, column: str) -> None:
        """Refuse a number that is written with marks that the options do not explain."""
        if good.all():
            return
        j, records = self.names.index(column), islice(self._records(), not self.given.columns, None)
        for line, cells in compress(records, ~good):
            if advice := _number_advice(cell := "".join(cells[j : j + 1]).strip()):
                raise ValueError(
                    f"{self.source.name}, line {line}: column {column!r} has {cell!r}. {advice}"
                )


def _single_spaced(text: str) -> str:
    """Aligned columns are parted by runs of blanks, which count as one."""
    return re.sub(r"[ \t]+", " ", text).replace("\n ", "\n").replace(" \n", "\n").lstrip(" ")


def _number_advice(cell: str) -> str | None:
    digits = cell.lstrip("+-−")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits):
        return "Pass --decimal , if that is a decimal comma, or else --thousands ,"
    if re.fullmatch(r"\d*,\d+([eE][-+]?\d+)?", digits):
        return "For decimal commas, pass --decimal ,"
    if match := re.fullmatch(r"\d{1,3}([,. '])\d{3}(?:\1\d{3})*([.,]\d+)?", digits):
        decimal = " --decimal ," if match[1] == "." or (match[2] or "")[:1] == "," else ""
        return f'If {match[1]!r} parts thousands, pass --thousands "{match[1]}"{decimal}'
    if re.fullmatch(r"\d*\.\d+([eE][-+]?\d+)?", digits) and math.isfinite(float(digits)):
        return "That is a decimal point, but --decimal gives a comma."
    return None
