"""The `osculate` command as a process, also run by `python -m osculate`."""

import atexit
import gc
import os


def run() -> None:
    # The libraries make many objects as they load, and no garbage.
    gc.set_threshold(100_000)
    from osculate.cli.main import main

    status = main()
    # Every file is closed and all output flushed. Taking the libraries apart would only cost time.
    atexit._run_exitfuncs()
    os._exit(status)


if __name__ == "__main__":
    run()
