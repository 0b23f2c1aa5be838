"""From a file and a formula to the arrays of a fit. No row is left out without a word."""

import re
from argparse import Namespace
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import Array
from osculate.cli import settings
from osculate.cli.reading.extent import Extent
from osculate.cli.reading.source import read_source
from osculate.cli.reading.table import Columns, Table
from osculate.cli.reading.totals import find_totals
from osculate.formula.grammar import normalized
from osculate.formula.model import Formula
from osculate.problems.losses import LOSSES


class Dataset(NamedTuple):
    model: Formula
    x: Array
    y: Array
    sigma: Any
    labels: Any  # Each row's group, or None.
    notes: list[str]  # On what was left out.
    sigma_x: Any = None  # Shaped like x.
    trials: Any = None

    def arguments(self, rows: Any = slice(None)) -> dict[str, Any]:
        """Return those of `curve_fit` that have an entry for each point, beside x and y."""
        given = {"sigma": self.sigma, "sigma_x": self.sigma_x, "trials": self.trials}
        return {name: one[..., rows] for name, one in given.items() if one is not None}


def load(given: Namespace, declared: Collection[str]) -> Dataset:
    """`declared` are the names that options have given as parameters."""
    draft = Formula(given.formula, ())
    draft.require_response()
    sigma, by = (None if name is None else normalized(name) for name in (given.sigma, given.by))
    spreads = settings.formulas(given.sigma_x, "--sigma-x", may_be_bare=True)
    trials = given.trials and normalized(given.trials)
    extra = [one for one in (*spreads.values(), trials) if one and not _is_number(one)]
    names = [*draft.responses, *draft.parameters, *filter(None, (sigma, by)), *extra]
    table = Table(read_source(given, draft.responses[0], names), given)
    model = Formula(given.formula, table.names, declared)
    table.require_columns(model.responses)
    model.require_data(table.names)
    if sigma is not None and (sigma in table.names or not _is_number(sigma)):
        extra.insert(0, sigma)
    numeric = [*model.responses, *model.predictors, *extra]
    read = table.read(list(dict.fromkeys(numeric)), by)
    read, notes = _first_table(table, read, [*model.predictors, *model.responses][0])
    totals, on_totals = find_totals(table, read)
    columns, labels = read.numbers, read.groups
    y = model.response(columns)
    checks: list[tuple[Any, str, str | None]] = [
        (np.isfinite(values), name, None) for name, values in columns.items()
    ]
    checks.append((np.isfinite(y), model.responses[0], f"valid in {model.response_label}"))
    loss = LOSSES[given.loss]
    checks.append((~(y < loss.least_value), model.responses[0], loss.valid_datum))
    if sigma is not None and sigma not in extra and not 0 < float(sigma) < np.inf:
        raise ValueError(f"--sigma needs a column or a positive number, not {sigma}.")
    if sigma in extra:
        checks.append((columns[sigma] > 0, sigma, "a positive standard deviation"))
    spreads = _by_predictor(spreads, model.predictors)
    for name in (one for one in spreads.values() if one in extra):
        checks.append((~(columns[name] < 0), name, "a standard deviation of zero or more"))
    if loss.most_value < np.inf:
        most = _numbers(trials or "1", columns, len(y))
        checks += [(~(most <= 0), trials, "a positive number of trials")] if trials in extra else []
        checks.append((~(y > most), model.responses[0], "a count of at most --trials"))
    if by is not None:
        checks.append((labels != "", by, "the name of a group"))
    kept, on_bad_rows = _usable_rows(table, checks, totals, read.ragged)
    rows = [
        _numbers(spreads.get(name, "0"), columns, len(y))[kept]
        for name in model.predictors
        if spreads
    ]
    return Dataset(
        model,
        model.select(columns)[..., kept],
        y[kept],
        None if sigma is None else _numbers(sigma, columns, len(y))[kept],
        None if labels is None else labels[kept],
        notes + on_totals + on_bad_rows,
        np.array(rows) if len(rows) > 1 else next(iter(rows), None),
        _numbers(trials, columns, len(y))[kept] if trials else None,
    )


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text))


def _numbers(text: str, columns: dict[str, Array], count: int) -> Array:
    """Return a column, or one number for every row."""
    return columns[text] if text in columns else np.full(count, float(text))


def _by_predictor(spreads: dict[str, str], predictors: list[str]) -> dict[str, str]:
    """Read `--sigma-x`, which need not name the predictor if there is only one."""
    if len(predictors) == len(spreads) == 1 and all(name == one for name, one in spreads.items()):
        return dict(zip(predictors, spreads.values(), strict=True))
    for name, text in spreads.items():
        if name not in predictors or name == text:
            raise ValueError(
                f"--sigma-x needs PREDICTOR=COLUMN, for one of: {', '.join(predictors) or 'none'}."
            )
    return spreads


def _first_table(table: Table, read: Columns, predictor: str) -> tuple[Columns, list[str]]:
    extent = Extent(table, read, predictor)
    extent.require_no_preamble()
    count, notes = extent.end()
    extent.require_whole_rows(count)
    comments = list(table.rows.comments)
    if count < len(read.ragged):
        comments = [line for line in comments if line < table.rows.lines[count]]
    if comments:
        notes.append(
            f"Left out {len(comments):,} comment line{'s' * (len(comments) > 1)}, the first at "
            f"line {comments[0]}. If they are data, pass --comment ''."
        )
    return read.first(count), notes


def _usable_rows(
    table: Table, checks: list[tuple[Any, str, str | None]], totals: Any, ragged: Any
) -> tuple[Any, list[str]]:
    good = np.logical_and.reduce([check[0] for check in checks]) | totals
    kept = good & ~totals
    if good.all():
        return kept if totals.any() else slice(None), []
    for passed, column, need in checks:
        # Numbers in another notation are no bad rows: dropping them would keep only the integers.
        if need is None:
            table.require_notation(passed | totals | ragged, column)
        if not table.given.drop_bad_rows or not kept.any():
            table.require(passed | totals, column, need)
    count, line = np.count_nonzero(~good), table.rows.lines[np.argmin(good)]
    return kept, [f"Left out {count:,} of {len(good):,} rows, the first at line {line}."]
