"""Arrays of cells. A cell is an integer that names one entry of one row of the tape.

To rearrange a stand-in, run NumPy's own function on its cells. Views and assignment then work as
they do for numbers, and nothing is recorded until the result is computed with. Cell 0 holds zero.
"""

import math

import numpy as np

from osculate.arrays.space import Array
from osculate.tape.recording.recorder import Recorder
from osculate.tape.sweeps import operations as op
from osculate.tape.sweeps.arrays import find_runs

ROW_SHIFT = 32  # A cell is row·2³² + entry.
ENTRY_MASK = 2**ROW_SHIFT - 1
RUNS_PER_SOURCE = 2  # With more, a source is placed by an index, and not run by run.


def cells_of_rows(tape: Recorder, rows: int | Array, shape: tuple[int, ...]) -> Array:
    """`rows` is one row, or an array of them along some axes, each of which spans the others."""
    if isinstance(rows, int):
        size = tape.sizes[rows] = math.prod(shape)
        return np.arange(rows << ROW_SHIFT, (rows << ROW_SHIFT) + size).reshape(shape)
    if rows.shape == shape:
        return rows << ROW_SHIFT
    spanned = [whole // part for whole, part in zip(shape, rows.shape, strict=True)]
    size = math.prod(spanned)
    tape.sizes.update(dict.fromkeys(rows.ravel().tolist(), size))
    return (rows << ROW_SHIFT) + np.arange(size).reshape(spanned)


def row_of_run(tape: Recorder, cell: int, length: int = 1) -> int:
    """Return a row that holds this cell and those after it."""
    row = cell >> ROW_SHIFT
    if tape.sizes.get(row, 1) == length:
        return row
    return tape.emit_array(op.SLICE, length, row, details=(cell & ENTRY_MASK, 0, 0))


def row_of_cells(tape: Recorder, cells: Array) -> int:
    """Return a row that holds these cells, in order."""
    flat = cells.flatten()
    first, (run, rise) = int(flat[0]), find_runs(flat)
    if run == len(flat):
        if rise or run == 1:
            return row_of_run(tape, first, run)
        return tape.emit_array(op.FILL, run, row_of_run(tape, first))
    least = int(flat.min())
    if least >> ROW_SHIFT != flat.max() >> ROW_SHIFT:
        return _assembled(tape, flat)
    # Counted from the least, the columns of `table[picked]` all have one index, which is kept once.
    index, details = tape.array(flat - least), (run, rise, least & ENTRY_MASK)
    return tape.emit_array(op.GATHER, len(flat), least >> ROW_SHIFT, c=index, details=details)


def placed(tape: Recorder, size: int, pieces: list[tuple[int, int, int]]) -> int:
    """Return a row of zeros with other rows in it. Each piece is a row, its start and length."""
    chain = tape.emit_array(op.ZEROS, size)
    for row, start, length in pieces:
        chain = tape.emit_array(op.PLACE, size, row, chain, details=(start, length, 0))
    return chain


def scattered(tape: Recorder, chain: int, size: int, row: int, places: Array) -> int:
    """Extend a chain of this size, by adding the entries of `row` at these places."""
    run, rise = find_runs(places)
    if run == len(places) and (rise or run == 1):
        return tape.emit_array(op.PLACE, size, row, chain, details=(int(places[0]), run, 0))
    least = int(places.min())
    index = tape.array(places - least)
    return tape.emit_array(op.SCATTER, size, row, chain, index, details=(run, rise, least))


def _assembled(tape: Recorder, flat: Array) -> int:
    """Return a row for cells that lie in several."""
    is_edge = np.ones(len(flat) + 1, bool)
    is_edge[1:-1] = flat[1:] - flat[:-1] != 1
    edges = is_edge.nonzero()[0]
    kept = flat[edges[:-1]] != 0
    starts, lengths = edges[:-1][kept], (edges[1:] - edges[:-1])[kept]
    sources = np.unique(flat[starts] >> ROW_SHIFT)
    if len(starts) <= RUNS_PER_SOURCE * len(sources):
        runs = zip(flat[starts].tolist(), lengths.tolist(), starts.tolist(), strict=True)
        return placed(
            tape, len(flat), [(row_of_run(tape, cell, n), start, n) for cell, n, start in runs]
        )
    order = np.argsort(flat >> ROW_SHIFT, kind="stable")
    chain = tape.emit_array(op.ZEROS, len(flat))
    for places in np.split(order, np.searchsorted(flat[order] >> ROW_SHIFT, sources))[1:]:
        chain = scattered(tape, chain, len(flat), row_of_cells(tape, flat[places]), places)
    return chain


def values_of_cells(tape: Recorder, cells: Array) -> Array:
    rows, which = np.unique(cells >> ROW_SHIFT, return_inverse=True)
    values = [tape.values[row] for row in rows.tolist()]
    starts = np.cumsum([0, *map(len, values)])
    return np.concatenate(values)[starts[which].reshape(cells.shape) + (cells & ENTRY_MASK)]
