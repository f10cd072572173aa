"""`pgrun.evaluate`: the `eval` command, called with Python's own values."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pgrun.cli.python import in_python
from pgrun.cli.python_values import dotted, plain
from pgrun.errors import UsageError
from pgrun.runner.results import RunResult
from pgrun.saved.command import runs_to_evaluate
from pgrun.saved.evaluation import Evaluator, Options
from pgrun.saved.rules import Given, rules_of
from pgrun.saved.sharing import cores_for, played_ahead
from pgrun.store.directory import existing


def evaluate_from_python(
    runs: Any,
    changes: Mapping[str, Any],
    against: Given | Iterable[Given],
    episodes: int,
    greedy: bool,
    checkpoint: str,
    trust: bool,
) -> list[dict[str, Any]]:
    if not 1 <= episodes <= 1_000_000 or episodes % 1:
        raise UsageError("episodes must be a whole number from 1 to 1,000,000.")
    if not isinstance(changes, Mapping):
        raise UsageError(
            'pgrun.evaluate takes changes as a mapping, such as {"env.kwargs.size": 8}.'
        )
    against = [against] if isinstance(against, str) or callable(against) else [*against]
    options = Options(int(episodes), greedy, checkpoint)
    task = {key.lstrip("+"): plain(value, key) for key, value in dotted(changes)}
    listed, trusted = [], set[Path]()
    for given in [runs] if isinstance(runs, str | os.PathLike) else runs:
        is_trusted = trust or isinstance(given, RunResult)  # which the caller has just trained
        listed += (found := runs_to_evaluate(existing(given), is_trusted))
        trusted |= {run.path for run in found if is_trusted}
    cores, results = cores_for(listed, fresh_process=False), []
    try:
        evaluator = Evaluator(options, rules_of(against), task, trusted, cores)
        with contextlib.closing(played_ahead(evaluator, listed)) as played:
            for run, policy in played:
                result = evaluator(run, policy)
                result.save()
                results.append(
                    {"directory": run.path, "seed": run.settings.seed} | result.as_json()
                )
    except UsageError as error:
        raise UsageError(in_python(str(error))) from None
    return results
