"""From a file and a formula to the arrays of a fit. No row is left out without a word."""

from argparse import Namespace
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import Array
from osculate.cli.extent import Extent
from osculate.cli.source import read_source
from osculate.cli.table import Columns, Table
from osculate.cli.totals import find_totals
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


def load(given: Namespace, declared: Collection[str]) -> Dataset:
    """`declared` are the names that options have given as parameters."""
    draft = Formula(given.formula, ())
    draft.require_response()
    sigma, by = (None if name is None else normalized(name) for name in (given.sigma, given.by))
    names = [*draft.responses, *draft.parameters, *filter(None, (sigma, by))]
    table = Table(read_source(given, draft.responses[0], names), given)
    model = Formula(given.formula, table.names, declared)
    table.require_columns(model.responses)
    model.require_data(table.names)
    numeric = [*model.responses, *model.predictors, *([] if sigma is None else [sigma])]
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
    if sigma is not None:
        checks.append((columns[sigma] > 0, sigma, "a positive standard deviation"))
    if by is not None:
        checks.append((labels != "", by, "the name of a group"))
    kept, on_bad_rows = _usable_rows(table, checks, totals, read.ragged)
    return Dataset(
        model,
        model.select(columns)[..., kept],
        y[kept],
        None if sigma is None else columns[sigma][kept],
        None if labels is None else labels[kept],
        notes + on_totals + on_bad_rows,
    )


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
