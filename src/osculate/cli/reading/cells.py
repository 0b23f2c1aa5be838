"""What one cell holds: a number, a mark for a missing value, or words."""

import math
import re

SPREADSHEET_ERRORS = r"#(?:N/A|[A-Z/0]+[!?])"  # Cells, though they start like comments.
NUMBER = re.compile(
    r"[-+−]?(?:\d{1,3}(?:[,. ']\d{3})+|\d+|(?=[.,]\d))(?:[.,]\d*)?(?:[eE][-+−]?\d+)?"
)
MISSING = re.compile(
    rf"\W*|[-+]?(?:nan|inf|infinity)|n[./]?[ad]\.?|null|none|{SPREADSHEET_ERRORS}", re.I
)


def is_number(cell: str) -> bool:
    """In any notation, so that a wrong --decimal does not hide where the table lies."""
    return bool(NUMBER.fullmatch(cell))


def is_word(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and not (is_number(cell) or MISSING.fullmatch(cell))


def width(cells: list[str]) -> int:
    """Count up to the last cell that is filled, since spreadsheets pad their rows."""
    return max((j + 1 for j, cell in enumerate(cells) if cell), default=0)


def notation_advice(cell: str) -> str | None:
    """Name the options that would make a number of the cell, if any would."""
    digits = cell.lstrip("+-−")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits):
        return "Pass --decimal , if that is a decimal comma, or else --thousands ,"
    if re.fullmatch(r"\d*,\d+([eE][-+]?\d+)?", digits):
        return "For decimal commas, pass --decimal ,"
    if match := re.fullmatch(r"\d{1,3}([,. '])\d{3}(?:\1\d{3})*([.,]\d+)?", digits):
        decimal = " --decimal ," if match[1] == "." or (match[2] or "")[:1] == "," else ""
        return f'If {match[1]!r} parts thousands, pass --thousands "{match[1]}"{decimal}'
    if re.fullmatch(r"\d*\.\d+([eE][-+]?\d+)?", digits) and math.isfinite(float(digits)):
        return "That is a decimal point, but --decimal gives a comma."
    return None
