"""Numbers, names and tables as text and as HTML."""

import math
from collections.abc import Sequence
from html import escape

MOST_NAMED = 10  # In one sentence.
LAST_PLACE = 1e-13  # Relative. A value has no digits at the place of a smaller error.

Table = Sequence[Sequence[str]]


def rounded(value: float, error: float) -> str:
    """Write value ± error, with two digits of the error, and the value to that place or two digits.

    >>> rounded(12.3456, 0.0996), rounded(1.2345e-6, 2.1e-8), rounded(0.312, 13.2)
    ('12.35 ± 0.10', '(1.234 ± 0.021)e-06', '0.31 ± 13')
    """
    if not (0 < error < math.inf and math.isfinite(value)):
        return f"{value:.6g}" if error != 0 else f"{value:.12g}"
    if error < LAST_PLACE * abs(value):
        return f"{value:.13g} ± {error:.1e}"
    place = _exponent(f"{error:.1e}") - 1
    if value and _exponent(f"{value:.1e}") <= place:
        return f"{_two_digits(value)} ± {_two_digits(error)}"
    size = max(_exponent(f"{value:e}") if value else place, place + 1)
    power = 0 if -4 < size < 6 and place <= 1 else size
    pair = " ± ".join(
        f"{round(number, -place) / 10.0**power:z.{max(power - place, 0)}f}"
        for number in (value, error)
    )
    return f"({pair})e{power:+03d}" if power else pair


def _two_digits(number: float) -> str:
    exponent = _exponent(scientific := f"{number:.1e}")
    return f"{float(scientific):.{max(1 - exponent, 0)}f}" if -5 < exponent < 3 else scientific


def _exponent(scientific: str) -> int:
    return int(scientific.partition("e")[2])


def aligned(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def listed(names: Sequence[str]) -> str:
    rest = len(names) - MOST_NAMED
    more = f" and {rest:,} more" if rest > 0 else ""
    return ", ".join(map(printable, names[:MOST_NAMED])) + more


def printable(label: str) -> str:
    return label if label.isprintable() else repr(label)


def tables_as_html(tables: dict[str, Table], remarks: Sequence[str]) -> str:
    parts, left = ["<table>"], 'style="text-align:left"'
    width = max(len(rows[0]) for rows in tables.values())
    for title, rows in tables.items():
        parts.append(f'<tr><th colspan="{width}" {left}>{escape(title)}</th></tr>')
        for row in rows:
            parts += ["<tr>", *(f"<td {left}>{escape(cell)}</td>" for cell in row), "</tr>"]
    return "".join([*parts, "</table>", *(f"<p>{escape(remark)}</p>" for remark in remarks)])
