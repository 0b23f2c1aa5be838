"""Find rows of totals by two signs: a label, and numbers that the other rows add up to.

A row with both is left out. A row with one may be data, so the user decides.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from osculate.cli.reading.aggregates import Block, Match, running_totals
from osculate.cli.reading.labels import mentions_total, says_total
from osculate.cli.reading.table import Columns, Table

CATEGORY_ROWS = 3  # A label on this many rows, most of which do not add up, names a kind of data.
CATEGORY_SAMPLE = 8  # Rows that are tried to settle that.
FOOTER_ROWS = 8  # A sum, a mean and the other usual statistics.
TOP_TRIES = 10  # Totals are seldom on top, so a match there must be this much less likely.
SUBTOTAL_REACHES = 64, 1024, 16384  # Rows searched for the next subtotal, the cheapest first.


def find_totals(table: Table, columns: Columns) -> tuple[Any, list[str]]:
    """Return a mask of the rows to leave out, and a note on them."""
    if table.given.totals == "keep":
        return np.zeros(len(columns.ragged), bool), []
    with np.errstate(all="ignore"):
        found = _Search(table, columns).run()
    if not found.any():
        return found, []
    count, line = int(found.sum()), table.rows.lines[np.argmax(found)]
    return found, [
        f"Left out {count:,} row{'s' * (count > 1)} of totals, the first at line {line}. "
        "If they are data, pass --totals keep."
    ]


class _Search:
    def __init__(self, table: Table, columns: Columns) -> None:
        self.rows, self.given = table.rows, table.given
        self.keys, self.groups = columns.label_keys, columns.groups
        self.values = np.array(list(columns.numbers.values())).T
        self.usable = np.logical_and.reduce([np.isfinite(one) for one in self.values.T])
        self.labelled = self.keys != 0
        self.found = np.zeros(len(self.keys), bool)

    def run(self) -> Any:
        if self.labelled.any():
            self._judge_labelled()
        for row in self._unlabelled():
            if self.given.drop_bad_rows:
                self.found[row] = True
            else:
                self._leave_out_if_asked(row, "holds the sums or means of other rows")
        self._extend_footer()
        return self.found

    def _judge_labelled(self) -> None:
        self._index_data()
        keys, counts = np.unique(self.keys[self.labelled], return_counts=True)
        for k in np.argsort(-counts)[: np.count_nonzero(counts >= CATEGORY_ROWS)]:
            if self._is_category(rows := np.flatnonzero(self.keys == keys[k])):
                self.labelled[rows] = False
                self._index_data()
        # Labelled rows on end share a number: that of the rows of data above them.
        runs = np.searchsorted(self.data, self.label_rows)
        matches = {row: self._match(row) for row in self.label_rows.tolist()}
        for row, match in matches.items():
            cells = self.rows.cells(row)
            named = says_total(cells) if not match.whole else mentions_total(cells)
            self.found[row] = named and any(match)
        beside_total = np.isin(runs, runs[self.found[self.label_rows]])
        for (row, match), run, beside in zip(matches.items(), runs, beside_total, strict=True):
            cells = self.rows.cells(row)
            in_footer = 0 < run == len(self.data)
            hinted = mentions_total(cells) and (match.response or in_footer)
            if self.found[row] or (match.whole and (beside or not self.usable[row])):
                self.found[row] = True
            elif match.whole or hinted or says_total(cells):
                self._leave_out_if_asked(row, "is labelled like a total or another statistic")

    def _index_data(self) -> None:
        self.data = np.flatnonzero(~self.labelled)
        self.label_rows = np.flatnonzero(self.labelled)
        self.whole_table = Block(self.values[self.data])

    def _is_category(self, rows: Any) -> bool:
        sample = rows[:CATEGORY_SAMPLE].tolist()
        if self.groups is not None and says_total([name := self.groups[rows[0]]]):
            # A total at each x is a series, and as a group of its own it is fitted apart.
            same_x = (self.values[rows, 1:] == self.values[rows - 1, 1:]).all()
            if same_x and (self.groups[rows] == name).all():
                return True
        in_footer = len(rows) < len(self.data) and rows[0] > self.data[-1]
        if in_footer and len(rows) <= FOOTER_ROWS:
            names = {
                tuple(filter(lambda c: mentions_total([c]), self.rows.cells(r))) for r in sample
            }
            if len(names) == len(rows):  # "Total A", "Total B" and so on.
                return False
        return 2 * sum(any(self._match(row)) for row in sample) <= len(sample)

    def _match(self, row: int) -> Match:
        best = Match(False, False)
        for block in self._blocks(row):
            if (match := block.match(self.values[row])).whole:
                return match
            best = max(best, match)
        return best

    def _blocks(self, row: int) -> Iterator[Block]:
        """Yield the rows up to the last label, all rows, and the rows down to the next label."""
        labels, k = self.label_rows, int(np.searchsorted(self.data, row))
        if k:
            end = self.data[k - 1] + 1
            j = int(np.searchsorted(labels, end))
            yield Block(self.values[labels[j - 1] + 1 if j else 0 : end])
        yield self.whole_table
        if k < len(self.data):
            j = int(np.searchsorted(labels, self.data[k]))
            yield Block(self.values[self.data[k] : labels[j] if j < len(labels) else None])

    def _leave_out_if_asked(self, row: int, reason: str) -> None:
        """A row that lacks a number is left for the check of bad rows."""
        if self.given.totals == "drop":
            self.found[row] = True
        elif self.usable[row]:
            raise ValueError(
                f"{self.rows.place(row)}: this row {reason}. Pass --totals drop to leave out "
                "such rows, or --totals keep if they are data."
            )

    def _unlabelled(self) -> Iterator[int]:
        """Yield subtotals, then totals at the foot, then a total on top, as `found` grows."""
        rest = np.flatnonzero(~self.found)
        values, start = self._without_found(), 0
        while (row := _next_subtotal(values[start:], len(values))) is not None:
            yield int(rest[start + row])
            start += row + 1
        rest, values = np.flatnonzero(~self.found), self._without_found()
        if len(rest) > 1:
            foot = np.arange(max(len(rest) - FOOTER_ROWS, 1), len(rest))
            hits = foot[running_totals(values, foot, len(rest) - foot)]
            yield from rest[hits[:1]].tolist()
        rest, values = np.flatnonzero(~self.found), self._without_found()
        if len(rest) > 1 and running_totals(values[::-1], np.array([len(rest) - 1]), TOP_TRIES)[0]:
            yield int(rest[0])

    def _without_found(self) -> Any:
        return self.values[~self.found] if self.found.any() else self.values

    def _extend_footer(self) -> None:
        """Below the totals of the whole table, other statistics need no label."""
        foot = np.arange(len(self.found))[-FOOTER_ROWS:]
        if not self.found[foot].any():
            return
        top = int(foot[np.argmax(self.found[foot])])
        above = Block(self.values[:top][~self.found[:top]])
        below = [row for row in range(top, len(self.found)) if not self.found[row]]
        if 2 * len(below) >= top or self.found[:top].any():  # They may be a last, short group.
            return
        for row in below:
            if self.usable[row] and above.match(self.values[row]).whole:
                self.found[row] = True
            else:
                self._leave_out_if_asked(row, "lies below the table's totals")


def _next_subtotal(values: Any, tries: int) -> int | None:
    for reach in SUBTOTAL_REACHES:
        rows = np.arange(1, min(reach, len(values)))
        if len(rows) and (hits := running_totals(values[:reach], rows, tries)).any():
            return int(rows[np.argmax(hits)])
        if reach >= len(values):
            break
    return None
