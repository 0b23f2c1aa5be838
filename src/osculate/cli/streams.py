"""The standard streams, any of which may be closed or full."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TextIO


class OutputError(Exception):
    """Standard output cannot be written. This is no OSError, since argparse would ignore one."""


def read_input() -> bytes:
    if sys.stdin is None or sys.stdin.closed:
        raise ValueError("Standard input is closed. Pipe a table in, or name a file.")
    try:
        return sys.stdin.buffer.read()
    except OSError as error:
        raise ValueError(f"Standard input cannot be read: {error.strerror or error}.") from None


def say(message: str) -> None:
    """Write one line on standard error."""
    if sys.stderr is None or sys.stderr.closed:  # `print` would turn to standard output.
        return
    try:
        print("osculate: " + " ".join(message.splitlines()), file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


@contextmanager
def checked_output() -> Iterator[None]:
    """Inside, a failure of standard output is an OutputError, or else a BrokenPipeError."""
    if sys.stdout is None or sys.stdout.closed:
        raise OutputError("Standard output is closed, so the result cannot be written.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every console has ± and ².
    with redirect_stdout(_CheckedOutput(sys.stdout)):
        yield


class _CheckedOutput(io.TextIOBase):
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError as error:
            _discard(self.stream)
            if isinstance(error, BrokenPipeError):
                raise
            reason = error.strerror or error
            raise OutputError(f"Standard output cannot be written: {reason}.") from None
        return len(text)


def _discard(stream: TextIO) -> None:
    """Python would complain again, and change the exit status, when it flushes at exit."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
