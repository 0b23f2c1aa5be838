"""`--csv`: the results as a table that a spreadsheet opens safely."""

import math
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from osculate.cli.output import save_file
from osculate.fitting.fit import Fit
from osculate.reports.report import statuses

STANDARD_OUTPUT = Path("-")
FORMULA_MARKS = ("=", "+", "-", "@")
NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")

MINUS_INFINITY = "-1e999"  # Programs read it as that. "-inf" would be a formula to a spreadsheet.
Rows = list[list[Any]]


def _cell(value: Any) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        if value == -math.inf:
            return MINUS_INFINITY
        return "" if value is None or math.isnan(value) else str(value)
    is_formula = unicodedata.normalize("NFKC", value).lstrip().startswith(FORMULA_MARKS)
    is_formula |= value.startswith(("\t", "\r", "\n"))
    is_risky = is_formula and not NEGATIVE_NUMBER.fullmatch(value)
    return '"' + "'" * is_risky + value.replace('"', '""') + '"'


def write_csv(rows: Iterable[Sequence[Any]], path: Path) -> None:
    text = "".join(",".join(map(_cell, row)) + "\n" for row in rows)
    if path == STANDARD_OUTPUT:
        sys.stdout.write(text)
    else:  # Excel reads UTF-8 only after a byte-order mark.
        encoding = "utf-8" if text.isascii() else "utf-8-sig"
        save_file(path, lambda draft: draft.write_text(text, encoding))


def rows_of_fit(fit: Fit, answers: dict[str, Any], values: dict[str, float]) -> Rows:
    """Return a row for each parameter, derived quantity and interval. The last have `values`."""
    errors = fit.stderr if fit.success else dict.fromkeys(fit.names)
    kinds = statuses(fit) if fit.success else [f"failed: {fit.reason}"] * len(fit.names)
    rows = {
        name: [fit.params[name], errors[name], kind]
        for name, kind in zip(fit.names, kinds, strict=True)
    }
    rows |= {name: [*one.values(), "derived"] for name, one in answers.get("derived", {}).items()}
    intervals, head = answers.get("intervals", {}), ["name", "value", "stderr", "status"]
    rows |= {name: [values[name], None, "derived"] for name in intervals if name not in rows}
    ends: dict[str, Any] = {
        name: intervals.get(name, [None, None]) if intervals else [] for name in rows
    }
    return [
        head + ["low", "high"] * bool(intervals),
        *([name, *row, *ends[name]] for name, row in rows.items()),
    ]


def rows_of_groups(found: list[dict[str, Any]], by: str) -> Rows:
    """Return a row for each of the separate fits."""
    has_bounds = any(fit.get("on_bound") for fit in found)

    def cells(fit: dict[str, Any]) -> list[tuple[str, Any]]:
        estimates = {name: (value, fit["stderr"][name]) for name, value in fit["params"].items()}
        estimates |= {name: tuple(one.values()) for name, one in fit.get("derived", {}).items()}
        row = [(by, fit["group"])]
        for name, (value, error) in estimates.items():
            row += [(name, value), (f"{name}_stderr", error)]
        for name, (low, high) in fit.get("intervals", {}).items():
            row += [(f"{name}_low", low), (f"{name}_high", high)]
        row += [(key, fit[key]) for key in ("points", "dof", "chi_squared", "reason")]
        return row + [("on_bound", ", ".join(fit.get("on_bound", ())))] * has_bounds

    return [
        [name for name, _ in cells(found[0])],
        *([cell for _, cell in cells(fit)] for fit in found),
    ]
