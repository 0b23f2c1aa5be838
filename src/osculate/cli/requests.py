"""What is asked of a fit afterwards: `--derive` and `--interval`."""

import math
from argparse import Namespace
from typing import Any, NamedTuple

from osculate.cli import settings
from osculate.fitting.fit import Fit
from osculate.formula.layout import Layout
from osculate.formula.quantities import quantity_from
from osculate.reports.report import rounded


class Requests(NamedTuple):
    """Each dict maps a name to a formula."""

    derived: dict[str, str]
    intervals: dict[str, str]
    level: float

    @classmethod
    def from_options(cls, given: Namespace, parameters: list[str]) -> "Requests":
        if not 0 < given.level < 1:
            raise ValueError(f"--level needs a number between 0 and 1, not {given.level:g}.")
        derived = settings.formulas(given.derive, "--derive", may_be_bare=True)
        for name in derived.keys() & set(parameters):
            raise ValueError(f"--derive cannot give the name {name}, which is a parameter's.")
        asked = settings.formulas(given.interval, "--interval", may_be_bare=True)
        intervals = {name: derived.get(text, text) for name, text in asked.items()}
        if not given.shared:  # Else names such as a[1] are known only once the groups are.
            for text in (*derived.values(), *intervals.values()):
                quantity_from(text, parameters)
        return cls(derived, intervals, given.level)

    def answered(self, fit: Fit) -> dict[str, Any]:
        """Return the JSON's fields. In a global fit a quantity may have an entry for each group."""
        fields: dict[str, Any] = {}
        for name, quantity in _for_each_group(self.derived, fit.layout).items():
            value, error = fit.derive(quantity)
            fields.setdefault("derived", {})[name] = {"value": value, "stderr": error}
        for name, quantity in _for_each_group(self.intervals, fit.layout).items():
            ends = fit.interval(quantity, self.level) if fit.success else (math.nan, math.nan)
            fields.setdefault("intervals", {})[name] = list(ends)
        return fields | ({"level": self.level} if self.intervals else {})


def _for_each_group(formulas: dict[str, str], layout: Layout) -> dict[str, Any]:
    found = {}
    for name, text in formulas.items():
        quantity = quantity_from(text, layout.positions)
        if not layout.local.intersection(quantity.names):
            found[name] = quantity
            continue
        for group in layout.groups:
            names = [layout.name_in(one, group) for one in quantity.names]
            label = f"{name}[{group}]" if name.isidentifier() else f"({name})[{group}]"
            found[label] = quantity._replace(names=names)
    return found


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
