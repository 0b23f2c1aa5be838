"""What the commands write: JSON and files."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from osculate.fitting.stored.export import as_json
from osculate.reports.axes import pyplot

PICTURE_FORMATS = (".png", ".pdf", ".svg")


def print_json(fields: dict[str, Any]) -> None:
    print(as_json(fields))


def check_folder(path: Path, flag: str) -> None:
    if not path.parent.is_dir():
        raise ValueError(f"{flag}: there is no folder {str(path.parent)!r}.")


def check_picture(path: Path | None) -> None:
    """Refuse, before any work is done, a picture that could not be saved."""
    if path is None:
        return
    if path.suffix.lower() not in PICTURE_FORMATS:
        raise ValueError(f"--plot needs a name that ends in {', '.join(PICTURE_FORMATS)}.")
    check_folder(path, "--plot")
    pyplot().switch_backend("agg")  # No window is wanted.


def save_file(path: Path, write: Callable[[Path], object]) -> None:
    """The file appears whole, or stays as it was."""
    draft = path.with_name(f".osculate-{os.getpid()}{path.suffix}")
    try:
        write(draft)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def save_picture(figure: Any, path: Path) -> None:
    try:
        save_file(path, lambda draft: figure.savefig(draft, dpi=150))
    finally:
        pyplot().close(figure)
