"""Whether a row's numbers are sums, means or other statistics of other rows, as printed."""

from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import Array

MOST_DIGITS = 12  # Beyond these, the order of summation shows.
ROUNDING = 1e-15  # Relative, of a decimal number in float64.
LONG_NUMBER = 1e3  # From here on, a whole number may have been rounded to four digits.
HALF_DIGIT = 0.51  # The most that printing moves a number, with room for floating point.
ROUNDING_SPREAD = 1.2  # Four standard deviations of a rounding error, in units of the last digit.
DIGITS_SAMPLE = 100  # Rows that show how many digits a column is printed with.
FEWEST_SUMMED = 3  # One more if the sum does not stand out, since 0, 1, 2, 3 ends in a sum.
FEWEST_AVERAGED = 5  # In fewer, a sweep such as 1, 2, 3, 2 would end in its mean.
SUM_OVER_LARGEST = 2.1  # A series that doubles is also near the sum of its earlier terms.
SUM_PRECISION = 0.02  # A sum is not rounded more coarsely than this share of itself.
CROWD = 10  # Rows within this many tolerances of a mean are its neighbours.
MOST_CHANCE = 0.01  # That some row of data matches by luck, even with fully correlated columns.


def last_digit(values: Array) -> Array:
    """Return the place value of each number's last digit that is not zero, as 0.01 for 0.250."""
    size = np.abs(np.nan_to_num(values))
    lead = 10.0 ** np.floor(np.log10(np.where(size > 0, size, 1)))
    unit = lead * 10.0**-MOST_DIGITS
    for digits in range(MOST_DIGITS - 1, -1, -1):
        place = lead * 10.0**-digits
        unit = np.where(abs(size - np.rint(size / place) * place) <= ROUNDING * size, place, unit)
    # Zeros before the point are digits, unless the number is long enough to have been cut.
    return np.minimum(unit, np.maximum(1, lead / LONG_NUMBER))


class Match(NamedTuple):
    response: bool  # The response is the sum or the mean.
    whole: bool  # Every number is the same statistic of its column.


class Block:
    """Rows that a total may stand for. Like a spreadsheet, it passes over cells with no number."""

    def __init__(self, values: Array) -> None:
        self.columns = [column[np.isfinite(column)] for column in values.T]
        self._known: dict[int, tuple[Array, Array]] = {}

    def _statistics(self, j: int) -> tuple[Array, Array]:
        """Return them, sum and mean first, and how far the rows' own rounding may move each."""
        if j not in self._known:
            column, n = self.columns[j], len(self.columns[j])
            sd, mean = column.std(ddof=1), column.mean()
            found = [column.sum(), mean, np.median(column), column.min(), column.max()]
            found += [np.ptp(column), sd, column.std(), sd**2, sd / n**0.5, 100 * sd / mean, n]
            noise = ROUNDING_SPREAD * np.median(last_digit(column[:DIGITS_SAMPLE])) / n**0.5
            self._known[j] = np.array(found), noise * np.r_[n, np.ones(len(found) - 2), 0]
        return self._known[j]

    def match(self, row: Array) -> Match:
        """Column 0 is the response."""
        if min(len(self.columns[j]) for j in (0, *np.flatnonzero(np.isfinite(row)))) < 2:
            return Match(False, False)
        agree = []
        for j, unit in enumerate(last_digit(row)):
            if j == 0 or np.isfinite(row[j]):
                found, noise = self._statistics(j)
                slack = HALF_DIGIT * unit + np.minimum(noise, SUM_PRECISION * abs(found))
                agree.append(abs(row[j] - found) <= slack)
        response, *others = agree
        # Beside any statistic of replicates stands their common x, which is its own mean.
        same = np.all([response, *(close | close[:2].any() for close in others)], 0)
        return Match(bool(response[:2].any()), bool(same.any()))


def _of_rows_above(way: np.ufunc, values: Array, rows: Array) -> Array:
    """Like `way.accumulate(values)[rows - 1]`, which would keep a result for every row."""
    first = rows.min()
    parts = np.vstack([way.reduce(values[:first]), values[first : rows.max()]])
    return way.accumulate(parts)[rows - first]


def running_totals(values: Array, rows: Any, tries: Any) -> Any:
    """Tell which of `rows` hold the sums or means of all rows above, too exactly for luck.

    `tries` is the number of rows that each had the same chance. Column 0 is the response.
    """
    known = np.isfinite(values)
    filled = np.where(known, values, 0)
    count, total = (_of_rows_above(np.add, one, rows) for one in (known, filled))
    low, high = (_of_rows_above(way, values, rows) for way in (np.fmin, np.fmax))
    row, half_digit = values[rows], HALF_DIGIT * last_digit(values[rows])
    noise = ROUNDING_SPREAD * np.median(last_digit(values[:DIGITS_SAMPLE]), 0) * np.sqrt(count)
    spread, off_sum, off_mean = high - low, abs(row - total), abs(row - total / count)
    is_sum = off_sum <= np.minimum(
        half_digit + noise, SUM_PRECISION * np.maximum(abs(total), spread)
    )
    mean_slack = np.minimum(half_digit + noise / count, SUM_PRECISION * spread)
    is_mean = off_mean <= mean_slack + 10.0**-MOST_DIGITS * abs(row)
    stands_out = is_sum & (abs(row) > SUM_OVER_LARGEST * np.maximum(-low, high))
    stands_out &= count >= FEWEST_SUMMED
    # The chance that a number drawn from the column's range comes as close.
    chance = 2 * np.maximum(np.where(is_sum, off_sum, off_mean), half_digit) / spread
    doubles = np.isclose(row, 2 * values[rows - 1], rtol=SUM_PRECISION, atol=0)
    exact = np.where(
        is_sum, ~doubles & (count > FEWEST_SUMMED), is_mean & (count >= FEWEST_AVERAGED)
    )
    exact &= chance * np.reshape(tries, (-1, 1)) < MOST_CHANCE
    found = (is_sum | is_mean).all(1) & (stands_out | exact).any(1)
    for k in np.flatnonzero(found & is_mean.all(1)):
        # Replicates at the centre of a design crowd around the mean, so one may well hit it.
        near = abs(values[: rows[k]] - row[k]) <= CROWD * mean_slack[k]
        found[k] = np.count_nonzero(near.all(1)) < 2
    # Beside a sum of responses, the other columns may hold anything, such as 0 or the next index.
    return found | (stands_out & exact)[:, 0]
