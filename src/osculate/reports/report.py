"""A fit in words and rounded numbers, as text or as HTML."""

import math
from collections.abc import Sequence
from html import escape
from itertools import combinations
from typing import Any

from osculate.problems.losses import loss_named

STRONG = 0.8  # Correlations of at least this size are listed.
MOST_CORRELATIONS = 10


def rounded(value: float, error: float) -> str:
    """Write value ± error, with two digits of the error, and the value to that place or two digits.

    >>> rounded(12.3456, 0.0996), rounded(1.2345e-6, 2.1e-8), rounded(0.312, 13.2)
    ('12.35 ± 0.10', '(1.234 ± 0.021)e-06', '0.31 ± 13')
    """
    if not (0 < error < math.inf and math.isfinite(value)):
        return f"{value:.6g}" if error != 0 else f"{value:.12g}"
    if error < 1e-13 * abs(value):  # The value has no digits at that place.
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
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def _parameter(fit: Any, name: str) -> tuple[str, str, str]:
    value, error = fit.params[name], fit.stderr[name]
    if name in fit.fixed:
        return name, rounded(value, 0.0), "fixed"
    if not fit.success:
        return name, rounded(value, math.nan), ""
    if name in fit.on_bound:
        return name, rounded(value, 0.0), "on a bound"
    if name in fit.undetermined:
        return name, rounded(value, error), "undetermined"
    share = 100 * error / abs(value) if value else math.inf
    return name, rounded(value, error), f"({float(f'{share:.2g}'):g}%)" if share < 1e3 else ""


def _statistics(fit: Any) -> list[tuple[str, str]]:
    misfit = loss_named(fit.loss).misfit
    # Keep two digits of what R² lacks, so that 0.9999987 does not read as 1.
    digits = (
        min(max(4, 1 - math.floor(math.log10(1 - fit.r_squared))), 12) if fit.r_squared < 1 else 4
    )
    return [
        (misfit, f"{fit.chi_squared:.6g}"),
        (f"reduced {misfit}", f"{fit.reduced_chi_squared:.4g}"),
        ("R²", f"{fit.r_squared:.{digits}f}"),
        ("AIC", f"{fit.aic:.2f}"),
        ("BIC", f"{fit.bic:.2f}"),
    ]


def _correlations(fit: Any) -> list[tuple[str, str]]:
    pairs = [
        (fit.correlation[i, j], f"{fit.names[i]}, {fit.names[j]}")
        for i, j in combinations(range(len(fit.names)), 2)
        if abs(fit.correlation[i, j]) >= STRONG
    ]
    pairs.sort(key=lambda pair: -abs(pair[0]))
    rows = [(names, f"{size:+.{3 if abs(size) < 0.999 else 6}f}") for size, names in pairs]
    rest = len(rows) - MOST_CORRELATIONS
    return rows[:MOST_CORRELATIONS] + [(f"and {rest} more", "")] * (rest > 0)


def notes(fit: Any) -> list[str]:
    """Return what a reader must know before trusting the numbers."""
    if not fit.success:
        return [f"{fit.message} These values are the best seen, not a solution."]
    said = [
        f"{name} is on a bound. The errors take no account of that; a profile interval does."
        for name in fit.on_bound
    ]
    if fit.dof == 0 and not fit.absolute_sigma:
        said.append("There are as many parameters as points, so the errors are undetermined.")
    elif fit.undetermined:
        said.append(
            f"The data do not determine {', '.join(fit.undetermined)}: other values fit as well. "
            "Fix a parameter, or simplify the model."
        )
    return said


def _sections(fit: Any) -> tuple[list[str], dict[str, Sequence[Sequence[str]]]]:
    verdict = "Converged" if fit.success else f"Failed ({fit.reason})"
    kind = loss_named(fit.loss)
    loss = "" if kind.is_linear else f", {kind.name} loss"
    source = kind.error_source if fit.absolute_sigma else "the scatter of the data"
    head = [
        f"Fit of {fit.model_name}",
        f"{verdict}: {len(fit.fun):,} points, {fit.dof:,} degrees of freedom{loss}",
    ]
    title = f"Parameters (± one standard error, from {source})" if fit.success else "Best point"
    tables: dict[str, Sequence[Sequence[str]]] = {
        title: [_parameter(fit, name) for name in fit.names],
        "Strong correlations": _correlations(fit) if fit.success else [],
        "Goodness of fit": _statistics(fit),
    }
    return head, {title: rows for title, rows in tables.items() if rows}


def as_text(fit: Any) -> str:
    head, tables = _sections(fit)
    blocks = [head, *([title, *aligned(rows, "  ")] for title, rows in tables.items()), notes(fit)]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def as_html(fit: Any) -> str:
    head, tables = _sections(fit)
    parts = [f"<p><b>{escape(head[0])}</b><br>{escape(head[1])}</p><table>"]
    left = 'style="text-align:left"'
    for title, rows in tables.items():
        parts.append(f'<tr><th colspan="3" {left}>{escape(title)}</th></tr>')
        for row in rows:
            parts += ["<tr>", *(f"<td {left}>{escape(cell)}</td>" for cell in row), "</tr>"]
    return "".join([*parts, "</table>", *(f"<p>{escape(note)}</p>" for note in notes(fit))])
