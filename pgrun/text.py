"""Text for people: paths, numbers, tables, and cells that spreadsheets must not execute."""

import contextlib
import csv
import hashlib
import io
import math
import os
import re
import shlex
import textwrap
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

TERMINAL_WIDTH, _MARGIN = 100, 13
_MAX_NAME_BYTES = 120
_IS_WINDOWS = os.name == "nt"


def say(text: str) -> None:
    """A closed terminal or pipe, or a log on a full disk, is no reason to stop training."""
    with contextlib.suppress(OSError):
        try:
            print(text, flush=True)
        except UnicodeEncodeError:  # under an ASCII locale, or redirected to a Windows code page
            print(text.encode("ascii", "backslashreplace").decode(), flush=True)


def grouped[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """In the order in which each key first comes."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def typed_path(text: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(text)).absolute()


def shown_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def for_shell(*words: str) -> str:
    """Words of a command, quoted so that they can be pasted into this system's shell."""
    return " ".join(map(_for_windows if _IS_WINDOWS else shlex.quote, words))


def _for_windows(word: str) -> str:
    """cmd knows only double quotes. `subprocess.list2cmdline` would leave &, ( and commas bare."""
    if re.fullmatch(r"[\w.:=+/\\-]+", word):
        return word
    escaped = re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""')
    return f'"{escaped}"'


def number(value: float | None) -> str:
    """About four significant digits, without an exponent at everyday sizes."""
    if value is None or not math.isfinite(value):
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def span(low: float, high: float) -> str:
    return "-" if math.isnan(low) else f"{number(low)} to {number(high)}"


def table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """The first `text_columns` are aligned left and the rest right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def fitted_table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """Columns that do not fit a terminal go into a further table below, after the first again."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    blocks = [[0]]
    for index in range(1, len(widths)):
        # The numbers start a block of their own unless they all fit, so that they stay together.
        coming = widths[index:] if index == text_columns > 1 else [widths[index]]
        line = [widths[column] for column in blocks[-1]] + coming
        if sum(line) + 2 * (len(line) - 1) > TERMINAL_WIDTH:
            blocks.append([0])
        blocks[-1].append(index)
    return "\n\n".join(
        table([[row[c] for c in block] for row in rows], sum(c < text_columns for c in block))
        for block in blocks
    )


def wrapped(text: str, width: int = TERMINAL_WIDTH) -> str:
    return textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False)


def titled(title: str, text: str) -> str:
    """With the title in a margin. Text of one line is wrapped."""
    lines = text if "\n" in text else wrapped(text, TERMINAL_WIDTH - _MARGIN)
    return title.ljust(_MARGIN) + textwrap.indent(lines, " " * _MARGIN)[_MARGIN:]


def csv_bytes(rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.10g}" if math.isfinite(value) else ""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return value


def safe_name(pairs: Iterable[tuple[str, str]]) -> str:
    """Such as `gamma_0.9,baseline_value`. Text that a path cannot hold is replaced, and a hash added."""
    plain = ",".join(f"{key}_{value}" for key, value in pairs)
    listed = re.sub(r"\[([\d,]*)\]", lambda match: match[1].replace(",", "x") or "none", plain)
    name = re.sub(r"[^\w.,+-]+", "-", listed).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    if name == listed and not name.endswith("."):
        return name
    return f"{name.strip('.-')}-{hashlib.sha256(os.fsencode(plain)).hexdigest()[:6]}"


def spelled(value: Any) -> str:
    """A setting's value as it would be typed."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, list):
        return f"[{','.join(map(spelled, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def spelled_budget(budget: Mapping[str, int]) -> str:
    amounts = " or ".join(f"{amount:,} {unit}" for unit, amount in budget.items())
    return f"{amounts}, whichever came first" if len(budget) > 1 else amounts


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def spelled_exactly(value: Any) -> str:
    """Like `spelled`, but with every digit."""
    if hasattr(value, "tolist"):  # NumPy's
        value = value.tolist()
    if isinstance(value, list | tuple | set | range):
        return f"[{','.join(map(spelled_exactly, value))}]"
    return repr(value) if isinstance(value, float) else spelled(value)
