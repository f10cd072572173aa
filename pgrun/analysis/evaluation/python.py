"""`pgrun.evaluate`"""

import os
from collections.abc import Callable, Iterable
from typing import Any

from pgrun.analysis.evaluation.command import options_of, runs_to_evaluate
from pgrun.analysis.evaluation.result import Evaluator
from pgrun.analysis.evaluation.tasks import Changes
from pgrun.analysis.saved import open_saved
from pgrun.errors import UsageError
from pgrun.store.directory import existing

Rival = str | Callable[[Any], Any]


def evaluate_from_python(
    runs: Any,
    changes: Changes,
    against: Rival | Iterable[Rival],
    episodes: int,
    greedy: bool,
    checkpoint: str,
    trust: bool,
) -> list[dict[str, Any]]:
    if not 1 <= episodes <= 1_000_000 or episodes % 1:
        raise UsageError("episodes must be a whole number from 1 to 1,000,000.")
    rivals = [against] if isinstance(against, str) or callable(against) else [*against]
    evaluator, results = Evaluator(options_of(int(episodes), greedy, checkpoint, rivals)), []
    is_one = isinstance(runs, str | os.PathLike) or hasattr(runs, "directory")
    for given in [runs] if is_one else runs:
        is_trusted = trust or hasattr(given, "directory")  # the caller has just trained it
        for run in runs_to_evaluate(existing(getattr(given, "directory", given)), is_trusted):
            result = evaluator(open_saved(run.path, checkpoint, is_trusted), changes)
            result.save()
            results.append({"directory": run.path, "seed": run.settings.seed} | result.as_json())
    return results
