"""`pgrun.report`"""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pgrun.errors import UsageError
from pgrun.reports.options import checked_options, with_keywords
from pgrun.reports.report import Report
from pgrun.store.directory import existing, sweep_above
from pgrun.store.run import run_paths


def report_from_python(runs: Any, **options: Any) -> Report:
    """`runs` is a result of `pgrun.train` or a directory, or several. Only `output=` writes files."""
    try:
        checked = checked_options(options)
        report = Report(_fewest_directories(_directories(runs)), checked)
    except UsageError as error:
        raise UsageError(with_keywords(str(error))) from None
    if checked.output:
        report.save(checked.output)
    return report


def _directories(runs: Any) -> list[Path]:
    if isinstance(runs, str | os.PathLike):
        return [existing(runs)]
    if isinstance(runs, Iterable) and (found := [p for run in runs for p in _directories(run)]):
        return found
    raise UsageError(f"pgrun.report takes what pgrun.train returned, or directories, not {runs!r}.")


def _fewest_directories(paths: Sequence[Path]) -> list[Path]:
    """A sweep's directory stands for all its runs, which keeps the report's command short."""
    by_sweep = defaultdict(list)
    for path in paths:
        by_sweep[sweep_above(path) or path].append(path)
    return [
        path
        for sweep, own in by_sweep.items()
        for path in ([sweep] if set(own) == set(run_paths(sweep)) else own)
    ]
