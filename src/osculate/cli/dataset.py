"""From a file and a formula to the arrays of a fit. No row is left out without a word."""

from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from osculate.cli.source import read_source
from osculate.cli.table import Table
from osculate.fitting.formula import Formula
from osculate.fitting.grammar import normalized
from osculate.linalg.space import Array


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
    if given.skip < 0:
        raise ValueError("--skip needs a number of lines, 0 or more.")
    sigma, by = (None if name is None else normalized(name) for name in (given.sigma, given.by))
    names = [*draft.responses, *draft.parameters, *filter(None, (sigma, by))]
    source = read_source(given, draft.responses[0], names)
    with TemporaryDirectory() as folder:
        table = Table(source, given, Path(folder))
        with table.database:
            model = Formula(given.formula, table.names, declared)
            table.require_columns(model.responses)
            model.require_data(table.names)
            numeric = [*model.responses, *model.predictors, *([] if sigma is None else [sigma])]
            columns, labels = table.read(list(dict.fromkeys(numeric)), by)
    y = model.response(columns)
    checks: list[tuple[Any, str, str | None]] = [
        (np.isfinite(values), name, None) for name, values in columns.items()
    ]
    checks.append((np.isfinite(y), model.responses[0], f"valid in {model.response_label}"))
    if given.loss == "poisson":
        checks.append((y >= 0, model.responses[0], "a count of zero or more"))
    if sigma is not None:
        checks.append((columns[sigma] > 0, sigma, "a positive standard deviation"))
    if by is not None:
        checks.append((labels != "", by, "the name of a group"))
    kept, notes = _usable_rows(table, checks, given.drop_bad_rows)
    return Dataset(
        model,
        model.select(columns)[..., kept],
        y[kept],
        None if sigma is None else columns[sigma][kept],
        None if labels is None else labels[kept],
        source.notes + notes,
    )


def _usable_rows(
    table: Table, checks: list[tuple[Any, str, str | None]], drop: bool
) -> tuple[Any, list[str]]:
    good = np.logical_and.reduce([check[0] for check in checks])
    if good.all():
        return slice(None), []
    for passed, column, need in checks:
        # Numbers in another notation are no bad rows: dropping them would keep only the integers.
        if need is None:
            table.require_notation(passed, column)
        if not drop or not good.any():
            table.require(passed, column, need)
    count, line = np.count_nonzero(~good), table.locate(int(np.argmin(good)))[0]
    return good, [f"Left out {count:,} of {len(good):,} rows, the first at line {line}."]
