"""A fit in words and rounded numbers, as text or as HTML."""

import math
from collections.abc import Sequence
from html import escape
from itertools import combinations
from typing import Any

from osculate.problems.losses import loss_named
from osculate.sensitivity.quality import correlation_of

STRONG = 0.8  # Correlations of at least this size are listed.
MOST_CORRELATIONS, MOST_GROUPS, MOST_NAMED = 10, 20, 10  # What a reader can take in.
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
    return ", ".join(map(printable, names[:MOST_NAMED])) + (
        f" and {rest:,} more" if rest > 0 else ""
    )


def statuses(fit: Any) -> list[str]:
    """Say of each parameter whether it is free, or else what sets its value."""
    tied = [name for name, mark in zip(fit.names, fit.layout.is_tied, strict=True) if mark]
    held = fit.names if fit.active and fit.success else ()
    kinds = {
        "set by a constraint": [
            name for name in held if fit.stderr[name] <= LAST_PLACE * abs(fit.params[name])
        ],
        "undetermined": fit.undetermined,
        "tied": tied,
        "on a bound": fit.on_bound,
        "fixed": fit.fixed,
    }
    found = {name: status for status, names in kinds.items() for name in names}
    return [found.get(name, "free") for name in fit.names]


def _estimate(fit: Any, name: str, status: str) -> tuple[str, str]:
    """Return a parameter's rounded value, and a remark."""
    value, error = fit.params[name], fit.stderr[name]
    if status == "fixed":
        return rounded(value, 0.0), status
    if not fit.success:
        return rounded(value, math.nan), ""
    if status == "tied":
        return rounded(value, error), f"= {fit.tied[name]}" if name in fit.tied else ""
    if status != "free":
        return rounded(value, error if status == "undetermined" else 0.0), status
    share = 100 * error / abs(value) if value else math.inf
    return rounded(value, error), f"({float(f'{share:.2g}'):g}%)" if share < 1e3 else ""


def _parameters(fit: Any) -> tuple[Table, Table]:
    """Return the table of those that have one value, and the table of the groups."""
    layout, status = fit.layout, dict(zip(fit.names, statuses(fit), strict=True))
    local = [name for name in layout.parameters if name in layout.local]
    single = [
        (name, *_estimate(fit, name, status[name]))
        for name in layout.parameters
        if name not in local
    ]
    if not local:
        return single, []
    rows = [["", *(f"{name} = {fit.tied[name]}" if name in fit.tied else name for name in local)]]
    for group in layout.groups[:MOST_GROUPS]:
        names = [layout.name_in(name, group) for name in local]
        cells = (_estimate(fit, name, status[name]) for name in names)
        rows.append(
            [
                printable(group),
                *(
                    cell if remark[:1] in ("", "(") else f"{cell} ({remark})"
                    for cell, remark in cells
                ),
            ]
        )
    return single, rows


def printable(label: str) -> str:
    return label if label.isprintable() else repr(label)


def _statistics(fit: Any) -> list[tuple[str, str]]:
    if fit.is_likelihood:
        rows = [("−log L", f"{fit.cost:.3f}"), ("AIC", f"{fit.aic:.2f}")]
        return rows + [("BIC", f"{fit.bic:.2f}")] * bool(fit.points)
    misfit = loss_named(fit.loss).misfit
    # Keep two digits of what R² lacks, so that 0.9999987 does not read as 1.
    digits = (
        min(max(4, 1 - math.floor(math.log10(1 - fit.r_squared))), 12) if fit.r_squared < 1 else 4
    )
    return [
        (misfit, f"{fit.chi_squared:.6g}"),
        (f"reduced {misfit}", f"{fit.reduced_chi_squared:.4g}"),
        *[("R²", f"{fit.r_squared:.{digits}f}")] * (not fit.errors_in_x),
        ("AIC", f"{fit.aic:.2f}"),
        ("BIC", f"{fit.bic:.2f}"),
    ]


def _correlations(fit: Any) -> list[tuple[str, str]]:
    """Of a global fit, those within the first group stand for the rest."""
    shown = fit.layout.index[0][~fit.layout.is_tied[fit.layout.index[0]]]
    matrix, names = (
        correlation_of(fit.covariance[shown[:, None], shown]),
        [fit.names[j] for j in shown],
    )
    pairs = [
        (matrix[i, j], f"{names[i]}, {names[j]}")
        for i, j in combinations(range(len(names)), 2)
        if abs(matrix[i, j]) >= STRONG
    ]
    pairs.sort(key=lambda pair: -abs(pair[0]))
    rows = [(names, f"{size:+.{3 if abs(size) < 0.999 else 6}f}") for size, names in pairs]
    rest = len(rows) - MOST_CORRELATIONS
    return rows[:MOST_CORRELATIONS] + [(f"and {rest} more", "")] * (rest > 0)


def notes(fit: Any) -> list[str]:
    """Return what a reader must know before trusting the numbers."""
    if not fit.success:
        return [f"{fit.message} These values are the best seen, not a solution."]
    said = []
    if fit.on_bound:
        effect = "The errors take no account of that; a profile interval does."
        if fit.is_likelihood:
            effect = "There the Hessian gives no error; a profile interval does."
        said.append(
            f"{listed(fit.on_bound)} {'are' if fit.on_bound[1:] else 'is'} on a bound. {effect}"
        )
    said += [
        f"The constraint {text} binds. The errors take it as an equation; intervals do not."
        for text in fit.active
        if " == " not in text
    ]
    if fit.untraced:
        said.append(f"Derivatives are by differences, as the model was not traced. {fit.untraced}")
    if len(fit.groups) > MOST_GROUPS:
        said.append(f"These are the first {MOST_GROUPS} groups; `to_frame()` and `--csv` give all.")
    if fit.dof == 0 and not fit.absolute_sigma:
        said.append("There are as many parameters as points, so the errors are undetermined.")
    elif fit.undetermined:
        said.append(
            f"The data do not determine {listed(fit.undetermined)}: other values fit as well. "
            "Fix a parameter, or simplify the model."
        )
    return said


def _head(fit: Any) -> tuple[list[str], str]:
    """Return the first two lines, and where the errors come from."""
    verdict = "Converged" if fit.success else f"Failed ({fit.reason})"
    groups = f" in {len(fit.groups):,} groups" if fit.groups else ""
    facts = (
        [f"{fit.points:,} points{groups}", f"{fit.dof:,} degrees of freedom"] if fit.points else []
    )
    if fit.is_likelihood:
        facts, source = [*facts[:1], "maximum likelihood"], "the Hessian"
    else:
        kind = loss_named(fit.loss)
        facts += [f"{kind.name} loss"] * (not kind.is_linear) + ["errors in x"] * fit.errors_in_x
        source = kind.error_source if fit.absolute_sigma else "the scatter of the data"
    return [f"Fit of {fit.model_name}", f"{verdict}: {', '.join(facts)}"], source


def _sections(fit: Any, more: Table) -> tuple[list[str], dict[str, Table]]:
    (head, source), (single, by_group) = _head(fit), _parameters(fit)
    errors = f" (± one standard error, from {source})" if fit.success else ""
    title = "Shared parameters" if fit.groups else "Parameters" if fit.success else "Best point"
    tables: dict[str, Table] = {
        title + errors: single,
        "Parameters of each group" + ("" if single else errors): by_group,
        "Derived quantities and intervals": more,
        "Strong correlations": _correlations(fit) if fit.success else [],
        "Goodness of fit": _statistics(fit),
    }
    return head, {title: rows for title, rows in tables.items() if rows}


def as_text(fit: Any, more: Table = ()) -> str:
    """`more` are the rows of derived quantities and intervals."""
    head, tables = _sections(fit, more)
    blocks = [head, *([title, *aligned(rows, "  ")] for title, rows in tables.items()), notes(fit)]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def as_html(fit: Any) -> str:
    head, tables = _sections(fit, ())
    return (
        f"<p><b>{escape(head[0])}</b><br>{escape(head[1])}</p>{tables_as_html(tables, notes(fit))}"
    )


def tables_as_html(tables: dict[str, Table], remarks: Sequence[str]) -> str:
    parts, left = ["<table>"], 'style="text-align:left"'
    width = max(len(rows[0]) for rows in tables.values())
    for title, rows in tables.items():
        parts.append(f'<tr><th colspan="{width}" {left}>{escape(title)}</th></tr>')
        for row in rows:
            parts += ["<tr>", *(f"<td {left}>{escape(cell)}</td>" for cell in row), "</tr>"]
    return "".join([*parts, "</table>", *(f"<p>{escape(remark)}</p>" for remark in remarks)])
