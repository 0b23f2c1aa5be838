"""A table's text as plain rows, one to a line, each of which keeps the number of its line."""

import re
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from osculate.cli.reading import quoting
from osculate.cli.reading.cells import SPREADSHEET_ERRORS, is_number
from osculate.cli.reading.source import Source

NO_COMMENT = "(?!)"  # A pattern that matches nothing.


class Rows:
    """Comments and blank rows are left as empty lines. Rows count from 0, below any header."""

    def __init__(self, source: Source, mark: str, has_header: bool) -> None:
        self.source, self.delimiter, self.has_header = source, source.delimiter, has_header
        self.comments: dict[int, str] = {}  # By line, without the mark.
        comment = rf" *(?!{SPREADSHEET_ERRORS}){re.escape(mark)}(.*)" if mark else NO_COMMENT
        text = "\n" + source.text
        if mark and mark in text:
            text = self._without_comments(text, comment)
        if not quoting.is_plain(text, self.delimiter):
            text = self._rewritten(re.compile(comment))
        elif self.delimiter == " ":
            text = quoting.single_spaced(text)
        blank = re.escape(quoting.SEPARATORS + self.delimiter)
        self.text = re.sub(rf'\n[ "\f{blank}]+(?=\n)', "\n", text)[1:]

    def _without_comments(self, text: str, comment: str) -> str:
        parts, line = re.split(rf"\n{comment}", text), self.source.first_line - 1
        for above, words in zip(parts[::2], parts[1::2], strict=False):
            line += above.count("\n") + 1
            self.comments[line] = words
        return "\n".join(parts[::2])

    def _rewritten(self, comment: re.Pattern[str]) -> str:
        """Go row by row, since a line inside a quoted cell is no comment."""
        self.comments.clear()
        lines, rows, width = iter(self.source.text.split("\n")), [""], 0
        line_count = self.source.text.count("\n")
        for text in lines:
            line = self.source.first_line + len(rows) - 1
            if match := comment.match(text):
                self.comments[line] = match[1]
                rows.append("")
            elif '"' not in text and width:
                spaced = self.delimiter == " "
                rows.append(quoting.single_spaced(text).strip(" ") if spaced else text)
            else:
                cells = quoting.take_row(text, lines, self.delimiter)
                width = width or len(cells)
                inner = [part for cell in cells for part in cell.split("\n")[1:]]
                never_closed = bool(inner) and len(rows) + len(inner) > line_count
                if never_closed or any(self._is_row(part, width) for part in inner):
                    raise ValueError(
                        f"{self.source.name}, line {line}: a quotation mark is not closed on its "
                        f"row. Correct the file, or end the table with --last-line {line - 1}."
                    )
                rows += [quoting.plain_row(cells, self.delimiter), *[""] * len(inner)]
        return "\n".join(rows)

    def _is_row(self, text: str, width: int) -> bool:
        """Tell a row that a stray quote has swallowed from the second line of a remark."""
        cells = quoting.split(text.replace('"', ""), self.delimiter)
        numbers = sum(map(is_number, cells))
        return numbers >= (1 if len(cells) >= max(width, 2) else max(2, len(cells) / 2))

    def top(self, count: int) -> list[list[str]]:
        """Return the cells of the first rows, with any header, and leave the rest unsplit."""
        found = islice(re.finditer(".+", self.text), count)
        return [quoting.split(match[0], self.delimiter) for match in found]

    @cached_property
    def _texts(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def lines(self) -> Any:
        """The line of each row, which DuckDB does not give."""
        filled = np.flatnonzero(np.fromiter(map(bool, self._texts), bool))
        return filled[int(self.has_header) :] + self.source.first_line

    def cells(self, row: int) -> list[str]:
        return quoting.split(self._texts[self.lines[row] - self.source.first_line], self.delimiter)

    def place(self, row: int) -> str:
        return f"{self.source.name}, line {self.lines[row]}"

    def most_cells(self) -> int:
        """An upper bound, since it counts quoted delimiters too."""
        return 1 + max(text.count(self.delimiter) for text in self._texts)
