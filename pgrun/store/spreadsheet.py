"""Numbers as spreadsheets write them: 1234.5, 1,234.5, 1.234,5 or 1 234,5."""

import math
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}\s'\u2019]\d{{3}})+"
    return re.compile(rf"([+-]?)({grouped}|\d+)(?:[{decimal}](\d*))?([eE][+-]?\d+)?")


_DECIMAL_POINT, _DECIMAL_COMMA = _pattern(".", ","), _pattern(",", ".")


def _number(cell: str, pattern: re.Pattern[str]) -> float | None:
    if cell in ("", "nan", "inf", "-inf"):
        return float(cell or "nan")
    if not (match := pattern.fullmatch(cell.replace("\N{MINUS SIGN}", "-"))):
        return None
    sign, whole, fraction, exponent = match.groups("")
    return float(f"{sign}{''.join(filter(str.isdigit, whole))}.{fraction}{exponent}")


def parse_numbers(
    columns: Mapping[str, Sequence[str]],
    lines: Sequence[int],
    whole: Collection[str],
    finite: Collection[str],
    delimiter: str,
) -> dict[str, np.ndarray]:
    """With the one decimal mark that fits every cell. An empty cell is NaN.

    `lines` numbers the rows. The columns named in `whole` and `finite` must be so.
    """
    cells = [
        (line, name, column[row])
        for row, line in enumerate(lines)
        for name, column in columns.items()
    ]

    def read_until_misfit(pattern: re.Pattern[str]) -> list[float]:
        values = []
        for _, name, cell in cells:
            value = _number(cell, pattern)
            if value is None or (name in finite and not math.isfinite(value)):
                break
            if name in whole and cell and not value.is_integer():
                break
            values.append(value)
        return values

    def quoted(index: int) -> str:
        line, name, cell = cells[index]
        return f"{name} on line {line} is {cell!r}"

    point, comma = map(read_until_misfit, (_DECIMAL_POINT, _DECIMAL_COMMA))
    values = max(point, comma, key=len)
    if len(values) < len(cells):
        raise ValueError(f"{quoted(len(values))}. Save it as a plain number")
    if len(point) == len(comma):
        for index in np.flatnonzero(~np.isclose(point, comma, atol=0, equal_nan=True)).tolist():
            # Between commas, a point is the decimal mark, as in the file that pgrun wrote.
            if delimiter != "," or "," in cells[index][2]:
                raise ValueError(
                    f"{quoted(index)}, which may mean {point[index]:g} or {comma[index]:g}. "
                    "Save it with commas between cells, decimal points and no thousands separators"
                )
    return dict(zip(columns, np.reshape(values, (len(lines), len(columns))).T, strict=True))
