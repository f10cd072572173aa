"""Evaluations as tables: by run, by setting, and against each rule."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pgrun.config.schema import SUCCESS
from pgrun.saved.episodes import Outcomes, Spread
from pgrun.saved.evaluation import Evaluation
from pgrun.store.run import setting_folder
from pgrun.text import fitted_table, number, shown_path, span

Row = dict[str, str]


def describe(root: Path, results: Sequence[Evaluation], failed: Sequence[Path]) -> str:
    settings = {
        folder: [*own]
        for folder, own in itertools.groupby(results, lambda one: setting_folder(one.run.path))
    }
    by_run = [
        {"run": _label(root, one.run.path), "trained episodes": f"{one.trained_episodes:,}"}
        | _cells([one.policy])
        for one in results
    ]
    by_run += [{"run": _label(root, path), "mean return": "not evaluated"} for path in failed]
    parts = [_table(by_run, 1)]
    has_seeds = len(settings) < len(results)
    if has_seeds:
        rows = [
            {"setting": _label(root, folder), "seeds": str(len(own))}
            | _cells([one.policy for one in own])
            for folder, own in settings.items()
        ]
        parts.append(
            f"By setting. With several seeds, std and the interval are over the seeds' mean returns.\n"
            f"{_table(rows, 1)}"
        )
    if results and results[0].rules:
        rows = [
            ({"setting": _label(root, folder)} if len(settings) > 1 else {}) | _against(name, own)
            for folder, own in settings.items()
            for name in results[0].rules
        ]
        heading = "Compared on the same episodes. The lead is the policy's return minus the rule's."
        parts.append(f"{heading}\n{_table(rows, 1 + (len(settings) > 1))}")
    return "\n\n".join(parts)


def _label(root: Path, path: Path) -> str:
    return (
        shown_path(path)
        if path == root or not path.is_relative_to(root)
        else str(path.relative_to(root))
    )


def _spread(returns: Sequence[np.ndarray]) -> Spread:
    """Over one run's episodes, or over several runs' means."""
    return Spread.of(returns[0] if len(returns) == 1 else np.mean(returns, axis=1))


def _info_cells(outcomes: Sequence[Outcomes]) -> Row:
    means = [one.info_means for one in outcomes]
    keys = dict.fromkeys(key for own in means for key in own)
    # A seed that never told of success had none.
    return {
        f"info/{key}": number(
            float(np.nanmean([own.get(key, 0 if key == SUCCESS else np.nan) for own in means]))
        )
        for key in keys
    }


def _interval_cell(spread: Spread) -> Row:
    return {"95% interval": span(*spread.interval)} if spread.interval else {}


def _cells(outcomes: Sequence[Outcomes]) -> Row:
    spread = _spread([one.returns for one in outcomes])
    deviation = {} if spread.std is None else {"std": number(spread.std)}
    return (
        {"mean return": number(spread.mean)}
        | deviation
        | _interval_cell(spread)
        | _info_cells(outcomes)
    )


def _against(name: str, results: Sequence[Evaluation]) -> Row:
    theirs = [one.rules[name] for one in results]
    lead = _spread([one.policy.returns - one.rules[name].returns for one in results])
    mean = number(float(np.mean([one.returns for one in theirs])))
    return (
        {"against": name, "its return": mean}
        | _info_cells(theirs)
        | {"lead": number(lead.mean)}
        | _interval_cell(lead)
    )


def _table(rows: Sequence[Row], text_columns: int) -> str:
    """A column appears only if some row has a cell in it."""
    names = [*dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)]
    return fitted_table(
        [names, *([row.get(name, "-") for name in names] for row in rows)], text_columns
    )
