"""The entry point: run a command, and turn whatever goes wrong into one line."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from osculate import __version__
from osculate.cli.streams import OutputError, checked_output, say

# Each is a module with `add_arguments`, `run` and an `EXAMPLE`. Only the one that runs is imported.
COMMANDS = {
    "fit": "Fit a formula to the columns of a file.",
    "compare": "Run the methods on a formula or a classic test function.",
    "compile": "Compile the kernels now, as for a container image, so that no call waits long.",
}
BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 2, 130, 141


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See `{self.prog} --help`.")


def _parser(arguments: Sequence[str]) -> Parser:
    parser = Parser(prog="osculate", description="Fit formulas to data, and compare optimizers.")
    parser.add_argument("--version", action="version", version=f"osculate {__version__}")
    commands = parser.add_subparsers(required=True, metavar="{fit,compare,compile}")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in arguments[:1]:
            module = import_module(f"osculate.cli.{name}")
            command.epilog = f"Example: {module.EXAMPLE}"
            command.set_defaults(run=module.run)
            module.add_arguments(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit status: 0, 1 if no minimum was found, or 2 for bad input or output."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with checked_output(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *place: say(str(message))
            given = _parser(arguments).parse_args(arguments)
            status: int = given.run(given)
            return status
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        return PIPE_CLOSED
    except KeyboardInterrupt:
        say("Interrupted.")
        return INTERRUPTED
    except OSError as error:
        say(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except (ValueError, ImportError, OutputError) as error:
        say(str(error))
    except Exception as error:
        say(f"{type(error).__name__}: {error}")
    return BAD_INPUT
