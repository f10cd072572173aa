"""`pgrun.evaluate`: the `eval` command, called with Python's own values."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pgrun.analysis.evaluation.command import runs_to_evaluate
from pgrun.analysis.evaluation.result import Evaluator, Options
from pgrun.analysis.evaluation.rules import Given
from pgrun.analysis.evaluation.sharing import evaluate_ahead
from pgrun.cli.outcome import RunResult
from pgrun.cli.python import in_python
from pgrun.cli.python_values import dotted, plain
from pgrun.errors import UsageError
from pgrun.store.directory import existing
from pgrun.system.processes import usable_cores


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
    rules = [against] if isinstance(against, str) or callable(against) else [*against]
    options = Options(int(episodes), greedy, checkpoint, rules)
    task = {key.lstrip("+"): plain(value, key) for key, value in dotted(changes)}
    listed, trusted = [], set[Path]()
    for given in [runs] if isinstance(runs, str | os.PathLike) else runs:
        is_trusted = trust or isinstance(given, RunResult)  # which the caller has just trained
        listed += (found := runs_to_evaluate(existing(given), is_trusted))
        trusted |= {run.path for run in found if is_trusted}
    cores, results = usable_cores(None, fresh_process=False), []
    evaluation_of = evaluate_ahead(Evaluator(options, task, trusted, cores), listed)
    for run in listed:
        try:
            result = evaluation_of(run)
        except UsageError as error:
            raise UsageError(in_python(str(error))) from None
        result.save()
        results.append({"directory": run.path, "seed": run.settings.seed} | result.as_json())
    return results
