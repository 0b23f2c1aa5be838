"""The `osculate` command as a process, also run by `python -m osculate`."""

import gc
import sys


def run() -> None:
    # Searching the libraries for garbage, as they load and at exit, takes a fifth of a run.
    gc.set_threshold(100_000)
    from osculate.cli.main import main

    status = main()
    gc.freeze()
    sys.exit(status)


if __name__ == "__main__":
    run()
