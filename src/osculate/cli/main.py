"""The entry point: run a command, and turn whatever goes wrong into one line."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from osculate import __version__
from osculate.cli import compare, fit
from osculate.cli.output import say

BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 2, 130, 141


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See `{self.prog} --help`.")


def _parser() -> Parser:
    parser = Parser(prog="osculate", description="Fit formulas to data, and compare optimizers.")
    parser.add_argument("--version", action="version", version=f"osculate {__version__}")
    commands = parser.add_subparsers(required=True, metavar="{fit,compare}")
    for name, module in (("fit", fit), ("compare", compare)):
        summary = module.run.__doc__
        command = commands.add_parser(name, help=summary, description=summary)
        command.epilog = f"Example: {module.EXAMPLE}"
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit status: 0, 1 if no minimum was found, or 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every console has ± and ².
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *place: say(str(message))
            given = _parser().parse_args(arguments)
            status: int = given.run(given)
            sys.stdout.flush()
            return status
    except BrokenPipeError:  # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except KeyboardInterrupt:
        say("Interrupted.")
        return INTERRUPTED
    except OSError as error:
        say(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except (ValueError, ImportError) as error:
        say(str(error))
    except Exception as error:
        say(f"{type(error).__name__}: {error}")
    return BAD_INPUT
