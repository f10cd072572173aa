"""`pgrun eval DIR [env.key=value ...]`"""

import itertools
from collections.abc import Sequence
from typing import Any

from pgrun.errors import UsageError
from pgrun.saved.command import evaluate

_MOST_TASKS = 1000


def evaluate_typed(settings: Sequence[str], **options: Any) -> None:
    evaluate(tasks=_tasks(settings) if settings else [{}], **options)


def _tasks(arguments: Sequence[str]) -> list[dict[str, Any]]:
    """One for each combination of the listed values."""
    from pgrun.config.compose import (  # which a plain eval need not wait for
        Composer,
        own_hydra_state,
    )

    with own_hydra_state():
        composer, choices = Composer(), {}
        for override in map(composer.parse, arguments):
            if override.is_delete() or override.is_interval_sweep() or override.package:
                raise UsageError(
                    f"eval cannot take {override.input_line}. Give it a value, or several."
                )
            texts = override.sweep_string_iterator() if override.is_sweep_override() else None
            singles = (
                [composer.parse(f"key={text}") for text in itertools.islice(texts, _MOST_TASKS + 1)]
                if texts
                else [override]
            )
            choices[override.key_or_group] = [single.value() for single in singles]
    combinations = list(itertools.islice(itertools.product(*choices.values()), _MOST_TASKS + 1))
    if not 0 < len(combinations) <= _MOST_TASKS:
        raise UsageError(
            f"eval takes from 1 to {_MOST_TASKS} combinations of environment settings."
        )
    return [dict(zip(choices, values, strict=True)) for values in combinations]
