"""Plan: from a command's jobs to checked runs, each with the record of what it is."""

import contextlib
import functools
import hashlib
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pgrun.config.checks import check
from pgrun.config.command import Override
from pgrun.config.compose import Composer
from pgrun.config.schema import MAX_RUNS, Settings, parse_settings
from pgrun.config.trees import Tree, Values, leaves
from pgrun.envs.catalogue import EnvCatalogue, EnvFacts
from pgrun.errors import UsageError
from pgrun.plugins.digests import learner_digests, variable_digests
from pgrun.runner.origin import inherit, with_origins
from pgrun.store.run import Record, Run
from pgrun.system.processes import with_variables
from pgrun.text import safe_name


def plan(
    composer: Composer,
    jobs: Sequence[Sequence[Override]],
    root: Path,
    envs: EnvCatalogue,
    first_number: int = 0,
) -> list[Run]:
    """A run for each seed of each job. Nothing is written, but for a folder that a job asks for."""
    command = repr([root, *(override.text for override in composer.overrides)])
    digest = hashlib.sha256(os.fsencode(command)).hexdigest()[:8]
    runs: dict[Path, Run] = {}
    without_effect: list[dict[str, str]] = []
    for number, overrides in enumerate(jobs, first_number):
        swept = composer.swept(overrides)
        folder = root / _folder_name(composer, swept, number)
        tree, variables = composer.job(overrides, number, folder)
        settings = inherit(parse_settings(tree), {override.key for override in overrides})
        env = envs(settings.env, variables)
        settings = _completed(settings, env, tree)
        with with_variables(variables):
            check(settings, env)
            learner = learner_digests(settings, env.digests)
        without_effect.append(_without_effect(overrides, settings, env))

        is_alone = not composer.is_sweep and settings.num_seeds == 1
        record = Record(
            depth=0 if is_alone else 1 + (folder != root),
            command=digest,
            job=number,
            swept={override.key: _resolved_value(override, tree) for override in swept},
            task=env.digests | variable_digests(variables),
            learner=learner,
        )
        if len(runs) + settings.num_seeds > MAX_RUNS:
            raise UsageError(
                f"That is over the limit of {MAX_RUNS:,} runs. Use fewer values or seeds."
            )
        for seed in range(settings.seed, settings.seed + settings.num_seeds):
            if (path := root if is_alone else folder / f"seed_{seed}") in runs:
                raise UsageError(
                    f"Seed {seed} would run twice with the same settings. Remove the repeated value, "
                    "or keep swept seeds num_seeds apart."
                )
            own = replace(settings, seed=seed, num_seeds=1, output_dir=None)
            runs[path] = Run(path, own, record, variables)

    # A tuner that chooses among names may find a use for a setting in a later batch.
    if not (composer.is_study and any(isinstance(override.value, str) for override in swept)):
        for key, reason in without_effect[0].items():
            if all(key in of_job for of_job in without_effect):
                raise UsageError(f"{key} has no effect with {reason}")
    return with_origins(list(runs.values()), envs)


def _folder_name(composer: Composer, swept: Sequence[Override], number: int) -> str:
    """Empty if nothing varies but the seed."""
    if composer.is_study:  # a tuner's values have too many digits for a name, and may repeat
        return f"trial_{number:03}"
    varied = {axis.key for axis in composer.axes if len(axis.choices) > 1} - {"seed", "num_seeds"}
    return safe_name((override.key, override.typed) for override in swept if override.key in varied)


def _resolved_value(override: Override, tree: Tree) -> Any:
    with contextlib.suppress(LookupError, TypeError):
        if "${" in repr(override.value):
            return functools.reduce(operator.getitem, override.key.split("."), tree)
    return override.value


def _completed(settings: Settings, env: EnvFacts, tree: Tree) -> Settings:
    """With all that depends on the environment."""
    if env.normalises_observations:  # saved runs that have it still open
        raise UsageError(
            "The wrapper NormalizeObservation keeps statistics that no saved policy would have. "
            "Remove it, and set normalize_observations=true."
        )
    net = settings.net
    if net.name == "auto" and env.is_image:  # as in conf/net/conv.yaml
        net = replace(
            net, name="conv", hidden=[512], activation=tree["net"].get("activation") or "relu"
        )
    elif net.name == "auto":
        net = replace(net, name="medium")
    return replace(settings, env=env.completing(settings.env), net=net)


def _without_effect(
    overrides: Sequence[Override], settings: Settings, env: EnvFacts
) -> dict[str, str]:
    """The typed settings that this job would ignore, each with the reason and the fix."""
    unused = settings.unused | ({} if env.actions.continuous else {"init.std": "discrete actions"})
    typed: Values = {}
    for override in overrides:
        typed |= leaves(override.key, override.value)
    ignored = {}
    for key in (key for key, value in typed.items() if value is not None):
        section, _, name = key.partition(".")
        if not (reason := unused.get(key) or unused.get(section)):
            continue
        if section != "net" or not settings.net.target:
            ignored[key] = f"{reason}. Remove it."
        elif name not in settings.net.kwargs:
            ignored[key] = f"{reason}. To pass it to your class, use +net.kwargs.{name}=…"
    return ignored
