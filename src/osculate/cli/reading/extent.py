"""Where a table's rows begin and end: below any preamble, and above any second table."""

from collections.abc import Iterator
from enum import Enum, auto
from itertools import groupby

import numpy as np

from osculate.cli.reading.cells import is_number, is_word, width
from osculate.cli.reading.labels import mentions_total
from osculate.cli.reading.quoting import split
from osculate.cli.reading.table import Columns, Table
from osculate.formula.grammar import normalized

STEADY_ROWS = 3  # This many good rows on end are data. Fewer may be numbers in a preamble.
TREND_ROWS = 1000  # The rows above a break that show how the predictor advances.
LONGEST_STEP = 3  # In the largest steps so far. It allows for a reading lost at the break.


class Trend(Enum):
    """What the predictor does across a break in the rows."""

    CONTINUES = auto()
    JUMPS = auto()  # Onward, but by more than a step.
    RESTARTS = auto()
    UNKNOWN = auto()  # The rows above are in no order, or no data follow.


class Extent:
    def __init__(self, table: Table, columns: Columns, predictor: str) -> None:
        self.table, self.rows, self.given = table, table.rows, table.given
        self.columns, self.x = columns, columns.numbers[predictor]
        self.used = [table.names.index(name) for name in columns.numbers]
        self.good = np.logical_and.reduce([np.isfinite(one) for one in columns.numbers.values()])
        self.data = np.flatnonzero(self.good)

    def require_no_preamble(self) -> None:
        """With no header to mark the start, whatever lies above the data must be skipped."""
        if self.rows.has_header or not len(self.data):
            return
        reach = min(STEADY_ROWS, len(self.data)) - 1
        steady = self.data[reach:] - self.data[: len(self.data) - reach] == reach
        start = int(self.data[np.argmax(steady)])
        stray = [row for row in range(start) if not self.good[row] and self._is_stray(row)]
        if not stray:
            return
        # Dropping will not do if it would fit numbers from the preamble.
        droppable = self.data[0] > stray[-1] and not self.columns.ragged[:start].any()
        if not (droppable and self.given.drop_bad_rows):
            raise ValueError(
                f"{self.rows.place(stray[0])}: {self._shown(stray[0])} is no row of data. If it "
                f"is part of a preamble, pass --skip {self.rows.lines[stray[-1]]}."
            )

    def _is_stray(self, row: int) -> bool:
        """Tell a line of a preamble from a row of data with a bad cell."""
        cells = self.rows.cells(row)
        keyed = is_word(cells[0]) and 0 in self.used
        if keyed or self._is_text(row):
            return True
        # A count of points or a line of settings, if no data lie above it.
        misfit = self.columns.ragged[row] or len(cells) < len(self.table.names)
        return bool(misfit and row < self.data[0])

    def end(self) -> tuple[int, list[str]]:
        """Return how many rows belong to the first table, and a note if others follow."""
        count = len(self.good)
        if self.given.last_line is not None or not len(self.data):
            return count, []
        count = next((run[0] for run in self._breaks() if self._begins_table(run)), count)
        self._require_no_header_in_comments(count)
        if count == len(self.good):
            return count, []
        line = self.rows.lines[count]
        return count, [
            f"Another table begins at line {line}, so the rest of the file is left out. Pass "
            f"--skip {line - 1} to fit that one, or --last-line N to set the end."
        ]

    def _breaks(self) -> Iterator[list[int]]:
        """Yield each run of rows of text that has data above it."""
        bad = np.flatnonzero(~self.good)
        text = (row for row in bad[bad > self.data[0]].tolist() if self._is_text(row))
        for _, run in groupby(enumerate(text), lambda pair: pair[1] - pair[0]):
            yield [row for _, row in run]

    def _is_text(self, row: int) -> bool:
        """A title or a header has more words than numbers, and not just beside missing values."""
        cells = self.rows.cells(row)
        used = [cells[j] for j in self.used if j < len(cells) and cells[j]]
        if used and not any(map(is_word, used)) and not self.columns.ragged[row]:
            return False
        words, numbers = sum(map(is_word, cells)), sum(map(is_number, cells))
        if numbers and mentions_total(cells):
            return False
        return words > numbers or (words == numbers and is_word(cells[0]))  # As in "Run 2".

    def _begins_table(self, run: list[int]) -> bool:
        """Tell a second table from bad rows in the first. Where either may be, stop."""
        if run[-1] + 1 == len(self.good):
            return False
        texts = [self.rows.cells(row) for row in run]
        header = max(filter(self._is_header, texts), key=width, default=None)
        has_title = any(width(cells) == 1 for cells in texts)
        if header is None and not has_title and not self._follows_gap(run[0]):
            return False
        trend = self._trend(run[0])
        if any(self._repeats_header(cells) for cells in texts):
            if trend is Trend.CONTINUES:  # The next page of the same table.
                return False
            # With --by, or with no title, two runs may have been joined to be fitted together.
            certain = not self._repeats_header(texts[0]) and self.columns.groups is None
        elif header is not None:
            set_apart = self._follows_gap(run[0]) or header is not texts[0]
            below = width(self.rows.cells(run[-1] + 1))
            reshaped = below == width(header) != width(self.rows.cells(run[0] - 1))
            renamed = any(normalized(cell) in self.table.names for cell in header if cell)
            if renamed or (reshaped and (set_apart or trend is not Trend.CONTINUES)):
                return True
            if (trend is Trend.CONTINUES and not set_apart) or width(header) < below:
                return self._title_begins_table(run, trend)
            certain = set_apart or trend is Trend.RESTARTS
            if not certain and self.data[-1] < run[0]:
                return False
        else:
            return self._title_begins_table(run, trend)
        if not certain:
            raise self._doubt(int(self.rows.lines[run[0]]), self._shown(run[0]))
        return True

    def _title_begins_table(self, run: list[int], trend: Trend) -> bool:
        """With no header, only the data below tell a title from a logger's remark."""
        if trend is Trend.CONTINUES or self.data[-1] < run[0]:
            return False
        set_apart = self._follows_gap(run[0]) or len(run) > 1
        if set_apart and trend is Trend.RESTARTS and self.columns.groups is None:
            return True
        if set_apart or trend is Trend.RESTARTS:
            raise self._doubt(int(self.rows.lines[run[0]]), self._shown(run[0]))
        return False

    def _is_header(self, cells: list[str]) -> bool:
        """Names differ, where "failed, failed" does not."""
        used = [cells[j] for j in self.used if j < len(cells)]
        words = set(filter(is_word, cells))
        if len(used) > 1 and len(set(used)) == 1:
            return False
        return len(words) > 1 and not any(map(is_number, used))

    def _repeats_header(self, cells: list[str]) -> bool:
        return [normalized(cell) for cell in cells if cell] == list(filter(None, self.table.names))

    def _follows_gap(self, row: int) -> bool:
        """Some files have a blank line after every row, which is no gap."""
        steps = np.diff(self.rows.lines[max(row - STEADY_ROWS, 0) : row + 1])
        return bool(steps[-1] > (steps[:-1].min() if len(steps) > 1 else 1))

    def _trend(self, row: int) -> Trend:
        k = int(np.searchsorted(self.data, row))
        if k == len(self.data):
            return Trend.UNKNOWN
        above, below = self.data[max(k - TREND_ROWS, 0) : k], self.data[k]
        groups = self.columns.groups
        # A new group starts its own series, but a number below names is another table's cell.
        is_new = groups is not None and groups[below] not in groups[above]
        if is_new and is_number(groups[below]) == is_number(groups[above[-1]]):
            return Trend.CONTINUES
        steps = np.diff(self.x[above])
        if not steps.any() or steps.min() < 0 < steps.max():
            return Trend.UNKNOWN
        step = (self.x[below] - self.x[above[-1]]) * np.sign(steps.sum())
        if step < 0:
            return Trend.RESTARTS
        return Trend.CONTINUES if step <= LONGEST_STEP * abs(steps).max() else Trend.JUMPS

    def _require_no_header_in_comments(self, count: int) -> None:
        """A program that writes one header as a comment writes the next one so too."""
        for line, text in self.rows.comments.items():
            cells = list(filter(None, split(text, self.rows.delimiter)))
            is_names = len(cells) > 1 and all(map(is_word, cells))
            if not (is_names and self.rows.source.header_is_comment):
                continue
            row = int(np.searchsorted(self.rows.lines, line))
            if not self.data[0] < row < count or len(cells) != width(self.rows.cells(row)):
                continue
            trend = self._trend(row)
            repeats = self._repeats_header(cells)
            reshaped = len(cells) != width(self.rows.cells(row - 1))
            if reshaped or trend is Trend.RESTARTS or (repeats and trend is not Trend.CONTINUES):
                raise self._doubt(line, repr(text.strip()[:40]))

    def _doubt(self, line: int, shown: str) -> ValueError:
        return ValueError(
            f"{self.rows.source.name}, line {line}: {shown} may begin another table. Pass "
            f"--last-line {line - 1} for the first, --skip {line - 1} for the next, or "
            f"--last-line {self.rows.lines[-1]} --drop-bad-rows to fit all rows as one."
        )

    def _shown(self, row: int) -> str:
        return repr(self.rows.delimiter.join(self.rows.cells(row))[:40])

    def require_whole_rows(self, count: int) -> None:
        """Refuse data with the wrong number of cells. Text and totals are merely bad rows."""
        for row in np.flatnonzero(self.columns.ragged[:count]).tolist():
            cells, line = self.rows.cells(row), self.rows.lines[row]
            is_data = any(map(is_number, cells)) and not mentions_total(cells)
            if self.given.drop_bad_rows and not is_data and len(self.data):
                continue
            advice = f"If the table ends above, pass --last-line {line - 1}."
            if not len(self.data) or row < self.data[0]:
                advice = (
                    "If the data begin below a preamble, pass --skip N, with --columns if the "
                    "header does not name each column once."
                )
            raise ValueError(
                f"{self.rows.place(row)}: there are {len(cells)} cells for "
                f"{len(self.table.names)} columns. Quote cells that hold "
                f"{self.rows.delimiter!r}, or pass the right --delimiter. {advice}"
            )
