"""What is asked of a fit afterwards: `--derive` and `--interval`."""

import math
import re
from argparse import Namespace
from typing import Any, NamedTuple

import numpy as np

from osculate.cli import settings
from osculate.fitting.fit import Fit
from osculate.formula.layout import Layout
from osculate.formula.quantities import QUOTED_OR_LABELLED, quantity_from
from osculate.reports.report import MOST_GROUPS
from osculate.reports.text import printable, rounded

# A name that is no function's. Quoted names and those with a group's label are matched whole.
NAME = re.compile(rf"{QUOTED_OR_LABELLED.pattern}|(?<![\w.])[^\W\d]\w*\b(?!\s*\()")
GROUP_COLUMNS = ("points", "dof", "chi_squared", "reason", "on_bound")  # In the CSV of `--by`.


class Requests(NamedTuple):
    """Each dict maps a name to a formula."""

    derived: dict[str, str]
    intervals: dict[str, str]
    level: float
    unanswered: list[str]  # Why each interval that a group lacks could not be found.

    @classmethod
    def from_options(cls, given: Namespace, parameters: list[str]) -> "Requests":
        if not 0 < given.level < 1:
            raise ValueError(f"--level needs a number between 0 and 1, not {given.level:g}.")
        columns = () if given.by is None or given.shared else (given.by, *GROUP_COLUMNS)
        derived: dict[str, str] = {}
        for name, text in settings.formulas(given.derive, "--derive", may_be_bare=True).items():
            if name in parameters or name in columns:
                owner = "a parameter's" if name in parameters else "a column's in the results"
                raise ValueError(f"--derive cannot give the name {name}, which is {owner}.")
            derived[name] = _expanded(text, derived)
        intervals = {}
        for name, text in settings.formulas(given.interval, "--interval", may_be_bare=True).items():
            intervals[name] = derived.get(text) or _expanded(text, derived)
            if name in (*parameters, *derived) and intervals[name] != derived.get(name, name):
                raise ValueError(f"--interval cannot give the name {name}, which is taken.")
        if not given.shared:  # Else names such as a[1] are known only once the groups are.
            for text in (*derived.values(), *intervals.values()):
                quantity_from(text, parameters)
        return cls(derived, intervals, given.level, [])

    def answered(self, fit: Fit, group: str | None = None) -> dict[str, Any]:
        """Return the JSON's fields. In a global fit a quantity may have an entry for each group.

        `group` is the label of a separate fit.
        """
        fields: dict[str, Any] = {}
        for name, text in self.derived.items():
            estimates = zip(*(np.ravel(part).tolist() for part in fit.derive(text)), strict=True)
            labels = _for_each_group(name, text, fit.layout)
            for label, (value, error) in zip(labels, estimates, strict=True):
                fields.setdefault("derived", {})[label] = {"value": value, "stderr": error}
        for name, text in self.intervals.items():
            quantities = _for_each_group(name, text, fit.layout)
            for label, quantity in quantities.items():
                ends = math.nan, math.nan
                try:
                    ends = fit.interval(quantity, self.level) if fit.success else ends
                except (ValueError, RuntimeError) as error:
                    if group is None and len(quantities) == 1:
                        raise
                    where = label if group is None else f"{label} in the group {group}"
                    self.unanswered.append(f"There is no interval of {printable(where)}: {error}")
                fields.setdefault("intervals", {})[label] = list(ends)
        return fields | ({"level": self.level} if self.intervals else {})

    def notes(self) -> list[str]:
        rest = len(self.unanswered) - 1
        return self.unanswered[:1] + [f"{rest:,} more could not be found either."] * (rest > 0)

    def values_of_intervals(self, fit: Fit) -> dict[str, float]:
        """Return the quantities that the intervals lie around."""
        return {
            label: float(fit.layout.value(fit.layout.untied(quantity), fit.x))
            for name, text in self.intervals.items()
            for label, quantity in _for_each_group(name, text, fit.layout).items()
        }

    def beyond_the_report(self, layout: Layout) -> set[str]:
        """Return the labels that belong to groups which the report leaves out."""
        asked = (self.derived | self.intervals).items()
        labels = (list(_for_each_group(name, text, layout)) for name, text in asked)
        return {label for each in labels for label in each[MOST_GROUPS:]}


def _expanded(text: str, known: dict[str, str]) -> str:
    """Write out the derived quantities that a formula names."""
    return NAME.sub(lambda name: f"({known[name[0]]})" if name[0] in known else name[0], text)


def _for_each_group(name: str, text: str, layout: Layout) -> dict[str, Any]:
    quantity = quantity_from(text, layout.positions)
    if not layout.local.intersection(quantity.names):
        return {name: quantity}
    stem = name if name.isidentifier() else f"({name})"
    return {
        f"{stem}[{group}]": quantity._replace(
            names=[layout.name_in(one, group) for one in quantity.names]
        )
        for group in layout.groups
    }


def interval_text(ends: list[float]) -> str:
    """Keep some digits of the width, however far from zero the ends are."""
    (low, high), size = ends, max((abs(end) for end in ends if math.isfinite(end)), default=0.0)
    digits = 4 + max(round(math.log10(size / (high - low))), 0) if 0 < high - low < size else 4
    return "" if math.isnan(low) else f"{low:#.{digits}g} to {high:#.{digits}g}"


def report_rows(fields: dict[str, Any]) -> list[tuple[str, str, str]]:
    rows = [(name, rounded(*one.values()), "") for name, one in fields.get("derived", {}).items()]
    for name, ends in fields.get("intervals", {}).items():
        rows.append((name, interval_text(ends), f"({100 * fields['level']:g}% profile interval)"))
    return rows
