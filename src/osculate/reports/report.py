"""A fit in words and rounded numbers, as text or as HTML."""

import math
from html import escape
from itertools import combinations
from typing import Any

from osculate.problems.losses import loss_named
from osculate.reports.text import (
    LAST_PLACE,
    Table,
    aligned,
    listed,
    printable,
    rounded,
    tables_as_html,
)
from osculate.sensitivity.quality import correlation_of

STRONG = 0.8  # Correlations of at least this size are listed.
NEARLY_ONE = 0.999  # From here on, three decimals of a correlation would say too little.
LARGEST_PERCENTAGE = 1e3  # A larger relative error means only that the value is near zero.
MOST_CORRELATIONS, MOST_GROUPS = 10, 20  # What a reader can take in.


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
    return rounded(
        value, error
    ), f"({float(f'{share:.2g}'):g}%)" if share < LARGEST_PERCENTAGE else ""


def _cell(fit: Any, name: str, status: str) -> str:
    """A group's row has no room for percentages."""
    estimate, remark = _estimate(fit, name, status)
    return f"{estimate} ({remark})" if remark and status != "free" else estimate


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
        rows.append([printable(group), *(_cell(fit, name, status[name]) for name in names)])
    return single, rows


def _statistics(fit: Any) -> list[tuple[str, str]]:
    if fit.is_likelihood:
        rows = [("−log L", f"{fit.cost:.3f}"), ("AIC", f"{fit.aic:.2f}")]
        return rows + [("BIC", f"{fit.bic:.2f}")] * bool(fit.points)
    misfit = loss_named(fit.loss).misfit
    # Keep two digits of what R² lacks, so that 0.9999987 does not read as 1.
    needed = 1 - math.floor(math.log10(1 - fit.r_squared)) if fit.r_squared < 1 else 0
    digits = min(max(needed, 4), 12)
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
    matrix = correlation_of(fit.covariance[shown[:, None], shown])
    names = [fit.names[j] for j in shown]
    pairs = [
        (matrix[i, j], f"{names[i]}, {names[j]}")
        for i, j in combinations(range(len(names)), 2)
        if abs(matrix[i, j]) >= STRONG
    ]
    pairs.sort(key=lambda pair: -abs(pair[0]))
    rows = [(names, f"{size:+.{3 if abs(size) < NEARLY_ONE else 6}f}") for size, names in pairs]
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
