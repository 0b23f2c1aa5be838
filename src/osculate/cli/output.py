"""What the commands write: messages, JSON and picture files."""

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from osculate.cli.streams import write_error
from osculate.reports.plots import pyplot

FORMAT_VERSION = 1
PICTURE_FORMATS = (".png", ".pdf", ".svg")


def say(message: str) -> None:
    """Write one line on standard error."""
    write_error("osculate: " + " ".join(message.splitlines()))


def print_json(fields: dict[str, Any]) -> None:
    print(json.dumps(_strict({"format_version": FORMAT_VERSION} | fields), indent=2))


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null."""
    if isinstance(value, dict):
        return {key: _strict(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_strict(entry) for entry in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def check_picture(path: Path | None) -> None:
    """Refuse, before any work is done, a picture that could not be saved."""
    if path is None:
        return
    if path.suffix.lower() not in PICTURE_FORMATS:
        raise ValueError(f"--plot needs a name that ends in {', '.join(PICTURE_FORMATS)}.")
    if not path.parent.is_dir():
        raise ValueError(f"--plot: there is no folder {str(path.parent)!r}.")
    pyplot().switch_backend("agg")  # No window is wanted.


def save_picture(figure: Any, path: Path) -> None:
    """The file appears whole, or stays as it was."""
    draft = path.with_name(f".osculate-{os.getpid()}{path.suffix}")
    try:
        figure.savefig(draft, dpi=150)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
        pyplot().close(figure)
