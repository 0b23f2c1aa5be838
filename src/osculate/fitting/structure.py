"""The arguments that make a fit more than one curve."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Structure(NamedTuple):
    """Those of `curve_fit` with these names."""

    tied: Any
    constraints: Any
    by: Any
    shared: Any
    sigma_x: Any

    def with_columns(self, model: Any, table: Any) -> "Structure":
        """Replace the names of columns by their values."""
        if not (isinstance(self.by, str) or isinstance(self.sigma_x, str | Mapping)):
            return self
        from osculate.fitting.errors_in_x import sigma_x_from
        from osculate.formula.model import column_or

        sigma_x = sigma_x_from(self.sigma_x, model, table)
        return self._replace(by=column_or(self.by, table, "by"), sigma_x=sigma_x)
