"""Read a table's columns, and name the place of any cell that is no number."""

import io
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import Array
from osculate.cli.reading.cells import notation_advice
from osculate.cli.reading.header import SAMPLE_ROWS
from osculate.cli.reading.labels import ANY_LABEL
from osculate.cli.reading.quoting import LINE_BREAK
from osculate.cli.reading.rows import Rows
from osculate.cli.reading.source import Source
from osculate.cli.settings import entries
from osculate.formula.grammar import normalized
from osculate.formula.model import require_column

# Column names never reach SQL: cells are c0, c1 and so on, and the rest is bound as parameters.
ROWS = """read_csv($path, auto_detect = false, header = $header, delim = $delimiter, quote = '"',
    escape = '"', columns = $columns, null_padding = true)"""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("reading the file").add_argument
    add("--decimal", choices=".,", default=".", metavar="MARK", help="'.' (default) or ','")
    add("--thousands", choices=[*",. '"], default="", metavar="MARK", help="between digit groups")
    add("--delimiter", metavar="MARK", help="a character, 'tab' or 'space' (default: detected)")
    add("--encoding", default="utf-8", metavar="NAME", help="such as cp1252 (default: utf-8)")
    add("--comment", default="#", metavar="MARK", help="starts a comment line (default: #)")
    add("--skip", type=int, default=0, metavar="N", help="leave out the first N lines")
    add("--last-line", type=int, metavar="N", help="the table ends at line N (default: detected)")
    add("--columns", metavar="A,B", help="the names of the columns of a file with no header")
    add("--drop-bad-rows", action="store_true", help="leave out rows that lack a usable number")
    add("--totals", choices=["keep", "drop"], help="what to do with rows that look like totals")


class Columns(NamedTuple):
    """Each array has one entry for each row."""

    numbers: dict[str, Array]  # NaN where a cell holds none. The response comes first.
    groups: Any  # The text of the --by column, or None.
    ragged: Any  # True if the row's cells cannot be matched with the columns.
    label_keys: Any  # Rows with the same words for totals share a key. It is 0 with no such word.

    def first(self, count: int) -> "Columns":
        numbers = {name: values[:count] for name, values in self.numbers.items()}
        groups = None if self.groups is None else self.groups[:count]
        return Columns(numbers, groups, self.ragged[:count], self.label_keys[:count])


class Table:
    def __init__(self, source: Source, given: Namespace) -> None:
        self.source, self.given = source, given
        self.rows = Rows(source, given.comment, has_header=not given.columns)
        top = self.rows.top(SAMPLE_ROWS)
        if len(top) <= self.rows.has_header:
            advice = " Its lines are comments: pass --comment ''." if self.rows.comments else ""
            raise ValueError(f"{source.name} has no rows of data.{advice}")
        cells, *below = top
        if not cells[0] and 2 * sum(len(row) == len(cells) - 1 for row in below) > len(below):
            del cells[0]  # A comment mark stood there, over no column.
        self.names = entries([given.columns]) if given.columns else list(map(normalized, cells))

    def _index(self, name: str) -> int:
        self.require_columns([name])
        return self.names.index(name)

    def require_columns(self, names: list[str]) -> None:
        for name in names:
            require_column(name, list(filter(None, self.names)))
            if self.names.count(name) > 1:
                raise ValueError(f"{self.source.name} has two columns named {name!r}: rename one.")

    def read(self, numeric: list[str], by: str | None) -> Columns:
        return (by is None and self._read_numbers(numeric)) or self._read_cells(numeric, by)

    def _read_numbers(self, numeric: list[str]) -> Columns | None:
        """NumPy reads a table of nothing but numbers before DuckDB has even started."""
        used, delimiter = list(map(self._index, numeric)), self.rows.delimiter
        if self.given.decimal != "." or self.given.thousands:
            return None
        text = io.BytesIO(self.rows.text.lstrip("\n").encode())
        layout: Any = {"delimiter": delimiter, "skiprows": int(self.rows.has_header)}
        try:
            cells = np.loadtxt(text, comments=None, ndmin=2, encoding="utf-8", **layout)
        except (ValueError, TypeError):
            return None
        if cells.shape[1] != len(self.names):
            return None
        numbers = {name: cells[:, j].copy() for name, j in zip(numeric, used, strict=True)}
        return Columns(numbers, None, np.zeros(len(cells), bool), np.zeros(len(cells), np.uint64))

    def _read_cells(self, numeric: list[str], by: str | None) -> Columns:
        """DuckDB reads a copy, so a file's name is never taken for a pattern or a URL."""
        from tempfile import TemporaryDirectory

        import duckdb

        config: dict[str, Any] = {"autoinstall_known_extensions": False}
        with TemporaryDirectory() as folder, duckdb.connect(config=config) as database:
            database.execute("SET enable_progress_bar = false")
            path = Path(folder) / "table.csv"
            path.write_text(self.rows.text.lstrip("\n"), "utf-8", newline="")

            def fetch(width: int) -> Any:
                # One column more, to catch a row with a cell too many.
                query = self._query(path, numeric, by, max(width, len(self.names)) + 1)
                return database.execute(*query).fetchnumpy().values()

            try:
                try:
                    *numbers, groups, ragged, keys = fetch(len(self.names))
                except duckdb.InvalidInputException:  # Some row is wider still.
                    *numbers, groups, ragged, keys = fetch(self.rows.most_cells())
            except duckdb.InvalidInputException as error:
                reason = " ".join(str(error).split("Possible")[0].split())[:300]
                name = self.source.name
                raise ValueError(f"{name} cannot be read as a table: {reason}") from None
        if ragged.any():
            numbers = [np.where(ragged, np.nan, values) for values in numbers]
        by_name = dict(zip(numeric, numbers, strict=True))
        return Columns(by_name, None if by is None else groups, ragged, keys)

    def _query(
        self, path: Path, numeric: list[str], by: str | None, width: int
    ) -> tuple[str, dict[str, Any]]:
        cell, parameters = self._notation()
        used, count = list(map(self._index, numeric)), len(self.names)
        casts = ", ".join(f"TRY_CAST({cell.format(j)} AS DOUBLE) AS n{j}" for j in used)
        texts = (f"if(n{j} IS NULL, c{j}, NULL)" if j in used else f"c{j}" for j in range(count))
        words = f"concat_ws('|', {', '.join(texts)})"
        extra = ", ".join(f"c{j}" for j in range(count, width))
        # Between spaces there is no telling which cell is the missing one.
        short = f"c{count - 1} IS NULL" if self.rows.delimiter == " " else "false"
        group = "false"
        if by is not None:
            group = f"replace(coalesce(trim(c{self._index(by)}), ''), '{LINE_BREAK}', chr(10))"
        key = f"hash(regexp_extract_all(lower({words}), $label, 1))"
        wanted = [
            *(f"coalesce(n{j}, 'NaN'::DOUBLE)" for j in used),
            group,
            f"{short} OR trim(concat({extra}), ' ' || chr(9)) <> ''",
            f"if(regexp_matches({words}, $label), {key}, 0::UBIGINT)",
        ]
        listed = ", ".join(f"{one} AS r{k}" for k, one in enumerate(wanted))
        return f"SELECT {listed} FROM (SELECT *, {casts} FROM {ROWS})", parameters | {
            "path": str(path),
            "header": self.rows.has_header,
            "delimiter": self.rows.delimiter,
            "columns": {f"c{j}": "VARCHAR" for j in range(width)},
            "label": ANY_LABEL,
        }

    def _notation(self) -> tuple[str, dict[str, Any]]:
        """Return SQL that respells cell `c{}` with a decimal point, and its parameters."""
        decimal, thousands = self.given.decimal, self.given.thousands
        if decimal == thousands:
            raise ValueError("--thousands and --decimal must differ.")
        # With a decimal comma, a point makes a cell unreadable rather than 1,000 times too small.
        marks = {"−": "-", ".": "?", decimal: "."} | ({thousands: ""} if thousands else {})
        cell = "c{}"
        parameters: dict[str, Any] = {}
        for k, (old, new) in enumerate(sorted(marks.items(), key=lambda pair: pair[1] == ".")):
            if old != new:
                cell = f"replace({cell}, $old{k}, $new{k})"
                parameters |= {f"old{k}": old, f"new{k}": new}
        return cell, parameters

    def cell(self, row: int, column: str) -> str:
        cells, j = self.rows.cells(row), self.names.index(column)
        return cells[j] if j < len(cells) else ""

    def require(self, good: Any, column: str, need: str | None = None) -> None:
        """Refuse the first row that is not `good`. By default the column needs a number."""
        if good.all():
            return
        row = int(np.argmin(good))
        cell, others = self.cell(row, column), int(np.count_nonzero(~good)) - 1
        found = f"has {cell[:40]!r}, not {need or 'a finite number'}" if cell else "is empty"
        more = f" ({others:,} more row{'s' * (others > 1)} too)" if others else ""
        raise ValueError(
            f"{self.rows.place(row)}: column {column!r} {found}{more}. "
            "Correct the file, or pass --drop-bad-rows to leave out such rows."
        )

    def require_notation(self, good: Any, column: str) -> None:
        """Refuse a number that is written with marks that the options do not explain."""
        for row in np.flatnonzero(~good).tolist():
            if advice := notation_advice(cell := self.cell(row, column)):
                raise ValueError(
                    f"{self.rows.place(row)}: column {column!r} has {cell!r}. {advice}"
                )
