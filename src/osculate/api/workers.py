"""The `workers` option: a map that may run in other processes."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from osculate.compiled.threads import core_count


@contextmanager
def worker_map(workers: Any) -> Iterator[Callable[..., Any]]:
    """Yield `map` for None or 1, a pool's map for a count (-1 is every core), or the map given."""
    if workers is None or workers == 1:
        yield map
    elif callable(workers):
        yield workers
    elif isinstance(workers, int) and (workers > 1 or workers == -1):
        with multiprocessing.Pool(core_count() if workers == -1 else workers) as pool:
            yield pool.imap
    else:
        raise ValueError(f"`workers` must be a count, -1 or a map function, not {workers!r}.")
