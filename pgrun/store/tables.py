"""Read a run's CSV logs, as pgrun wrote them or as a spreadsheet saved them again."""

import contextlib
import csv
import io
import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from pgrun.messages import UsageError
from pgrun.store.run import UPDATES
from pgrun.text import shown_path

# Metrics follow these, under names that hold a slash.
EPISODE_COLUMNS = ["episode", "steps", "episode_return", "episode_length"]
UPDATE_COLUMNS = ["update", "episode", "steps"]
INFO = "info/"
COUNTS = {"update", "episode", "steps", "episode_length"}

Table = dict[str, np.ndarray]


def read_table(path: Path, is_complete: bool = True) -> Table:
    """A log's columns, in the order of training, with NaN for a metric's empty cell.

    An incomplete log may end in half a line.
    """
    text = path.read_text("utf-8-sig", errors="replace") if path.exists() else ""
    text = f"{text}\n" if is_complete else text[: text.rfind("\n") + 1]
    if not text.strip():
        return {}
    needed = UPDATE_COLUMNS if path.name.endswith(UPDATES) else EPISODE_COLUMNS[:3]
    try:
        return _in_order(_as_written(text, needed) or _as_saved_again(text, needed), needed)
    except (ValueError, csv.Error) as error:
        raise UsageError(f"Cannot read {shown_path(path)}: {error}.") from None


def _is_metric(name: str, needed: list[str]) -> bool:
    return "/" in name if needed is UPDATE_COLUMNS else name.startswith(INFO)


def _as_written(text: str, needed: list[str]) -> Table | None:
    """The quick way, for a file in pgrun's own form."""
    header, _, body = text.partition("\n")
    names = header.split(",")
    first = UPDATE_COLUMNS if needed is UPDATE_COLUMNS else EPISODE_COLUMNS
    metrics = names[len(first) :]
    if (
        names[: len(first)] != first
        or not all(_is_metric(name, needed) for name in metrics)
        or not body.strip()
    ):
        return None
    if metrics:
        body = body.replace(",,", ",nan,").replace(",,", ",nan,").replace(",\n", ",nan\n")
    with contextlib.suppress(ValueError):
        columns = np.loadtxt(io.StringIO(body), delimiter=",", comments=None, ndmin=2).T
        if np.isfinite(columns[: len(needed)]).all():
            return dict(zip(names, columns, strict=True))
    return None


def _as_saved_again(text: str, needed: list[str]) -> Table:
    delimiter, names, header_line = _find_header(text, needed)
    places = {
        name: names.index(name)
        for name in names
        if name in (*EPISODE_COLUMNS, *needed) or _is_metric(name, needed)
    }
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    lines, rows = [], []
    for row in reader:
        cells = [cell.strip() for cell in row] + [""] * (len(names) - len(row))
        # A row with no episode or update number is a blank, a note or a total.
        if reader.line_num <= header_line or not cells[places[needed[0]]][:1].isdigit():
            continue
        # A comma inside a number moves every cell after it.
        if delimiter == "," and any(cell.isdigit() for cell in cells[len(names) :]):
            raise ValueError(f"line {reader.line_num} has more cells than there are column names")
        for name in needed:
            if not cells[places[name]]:
                raise ValueError(f"line {reader.line_num} has no {name}. Restore it")
        lines.append(reader.line_num)
        rows.append(cells)
    columns = {name: [row[place] for row in rows] for name, place in places.items()}
    return parse_numbers(columns, lines, COUNTS, finite=needed, delimiter=delimiter)


def _find_header(text: str, needed: list[str]) -> tuple[str, list[str], int]:
    """The delimiter, the column names and their line number. A title may stand above them."""
    for number, line in enumerate(text.split("\n"), 1):
        for delimiter in ",;\t":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [c.strip() if "/" in c else "_".join(c.lower().split()) for c in cells]
            if repeated := [name for name in needed if names.count(name) > 1]:
                raise ValueError(f"two columns are named {repeated[0]}. Rename the added one")
            if set(needed) <= set(names):
                return delimiter, names, number
    raise ValueError(f"no line names the columns {', '.join(needed)}. Save it as CSV in UTF-8")


def _in_order(table: Table, needed: list[str]) -> Table:
    """Undo sorting and copying. Rows that were filtered out cannot be made up for."""
    key = needed[0]
    if not np.array_equal(table[key], np.arange(1, len(table[key]) + 1)):
        numbers, first, inverse = np.unique(table[key], return_index=True, return_inverse=True)
        for name in needed:
            if len(differing := table[key][table[name] != table[name][first][inverse]]):
                raise ValueError(f"two rows for {key} {differing[0]:.0f} differ. Delete one")
        if len(gaps := np.flatnonzero(numbers != np.arange(1, len(numbers) + 1))):
            raise ValueError(f"{key} {gaps[0] + 1} is missing. Save it with all its rows")
        table = {name: column[first] for name, column in table.items()}
    if (table["steps"][1:] <= table["steps"][:-1]).any():
        raise ValueError(f"its steps do not rise with each {key}. Restore the file")
    return table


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
