"""The version of pickled results."""

from typing import Any

PICKLE_VERSION = 1  # Of `Result`, `Fit` and `Fits`, which pickle as plain data.


def require_known_version(state: dict[str, Any]) -> None:
    if (version := state.get("format_version", 0)) > PICKLE_VERSION:
        raise ValueError(
            f"This result was stored in format {version}, and this Osculate reads up to "
            f"{PICKLE_VERSION}: upgrade it."
        )
