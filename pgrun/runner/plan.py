"""Plan: from a command's jobs to checked runs, each with the record of what it is."""

import contextlib
import dataclasses
import functools
import hashlib
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gymnasium.spaces import Discrete
from msgspec.structs import replace

from pgrun.config.checks import check
from pgrun.config.command import Override
from pgrun.config.compose import Composer
from pgrun.config.schema import MAX_RUNS, Settings, parse_settings, to_dict
from pgrun.config.trees import Tree, Values, leaves
from pgrun.envs.catalogue import EnvCatalogue, EnvFacts
from pgrun.envs.saved_spaces import check_spaces_fit
from pgrun.messages import UsageError, suggest
from pgrun.plugins.digests import DATA, learner_digests, variable_digests
from pgrun.store.checkpoint import read_checkpoint
from pgrun.store.run import CHECKPOINT, Record, Run, run_paths, setting_folder
from pgrun.system.processes import with_variables
from pgrun.text import safe_name, shown_path, spelled, typed_path


def plan(
    composer: Composer,
    jobs: Sequence[Sequence[Override]],
    root: Path,
    envs: EnvCatalogue,
    first_number: int = 0,
    names: Sequence[str] = (),
) -> list[Run]:
    """A run for each seed of each job. It writes only a job's folder, if a setting names that.

    `names` are for the jobs' folders, in place of their swept values.
    """
    command = repr([root, *(override.text for override in composer.overrides)])
    digest = hashlib.sha256(os.fsencode(command)).hexdigest()[:8]
    runs: dict[Path, Run] = {}
    without_effect: list[dict[str, str]] = []
    for number, overrides in enumerate(jobs, first_number):
        swept = composer.swept(overrides)
        folder = root / (names[number] if names else _folder_name(composer, swept, number))
        tree, variables = composer.job(overrides, number, folder)
        settings = inherit(parse_settings(tree), {override.key for override in overrides})
        settings = _scheduled(settings, envs(settings.env, variables))
        settings = _completed(settings, envs(settings.env, variables), tree)
        env = envs(settings.env, variables)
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

    # A tuner that chooses among listed values may find a use for a setting in a later batch.
    if not (composer.is_study and any(axis.choices for axis in composer.axes)):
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


def _scheduled(settings: Settings, env: EnvFacts) -> Settings:
    """A scheduled setting is recorded at its last value, which makes that the run's task.

    `lr` is recorded at its highest, since other rates follow its share of that.
    """
    schedule, kwargs = settings.schedule, dict(settings.env.kwargs)
    parameters = env.dynamics.parameters if env.dynamics else {}
    numbers = [name for name, value in parameters.items() if type(value) in (int, float)]
    for name, values in schedule.kwargs.items():
        if name not in numbers:
            raise UsageError(
                f"schedule.{name} is not lr, entropy_bonus, gamma, or a numeric parameter of compiled "
                f"dynamics. {suggest(name, ['lr', 'entropy_bonus', 'gamma', *numbers])}"
            )
        last = type(parameters[name])(values[-1])
        if kwargs.setdefault(name, last) != values[-1]:
            raise UsageError(
                f"schedule.{name} ends at {values[-1]:g}, but env.kwargs.{name} would be "
                f"{kwargs[name]}. End it at the value of the task that you want."
            )
    if schedule.lr and not max(schedule.lr):
        raise UsageError("schedule.lr is 0 throughout. Give it a value above 0.")
    ends: dict[str, Any] = {key: values[-1] for key, values in schedule.of_learner.items()}
    ends |= {"lr": max(schedule.lr)} if schedule.lr else {}
    return replace(settings, env=replace(settings.env, kwargs=kwargs), **ends)


def _completed(settings: Settings, env: EnvFacts, tree: Tree) -> Settings:
    """With all that depends on the environment."""
    if env.normalises_observations:  # saved runs that have it still open
        raise UsageError(
            "The wrapper NormalizeObservation keeps statistics that no saved policy would have. "
            "Remove it, and set normalize_observations=true."
        )
    net, is_discrete = settings.net, isinstance(env.observation_space, Discrete)
    # Users' classes and the linear baseline expect a one-hot vector.
    needs_vector = settings.baseline.name == "linear" or any(one.target for one in settings.plugins)
    relu_unless_typed = tree["net"].get("activation") or "relu"
    if net.name == "auto" and env.image:  # as in conf/net/conv.yaml
        net = replace(net, name="conv", hidden=[512], activation=relu_unless_typed)
    elif net.name == "auto" and is_discrete and not needs_vector:
        net = replace(net, name="table", hidden=[])
    elif net.name == "auto" and env.actions.continuous and settings.update == "batch":
        net = replace(net, name="medium", activation=relu_unless_typed)
    elif net.name == "auto":
        net = replace(net, name="medium")
    if (is_table := net.name == "table") and (net.hidden or not is_discrete):
        raise UsageError(
            "net=table needs a Discrete observation, and has no hidden layers. Use net=medium."
        )
    if not env.actions.continuous:
        settings = replace(settings, action_scale_lr=None)
    if is_table:
        settings = replace(settings, normalize_observations=False)
    return replace(settings, env=replace(env.completing(settings.env), as_index=is_table), net=net)


def _without_effect(
    overrides: Sequence[Override], settings: Settings, env: EnvFacts
) -> dict[str, str]:
    """The typed settings that this job would ignore, each with the reason and the fix."""
    unused = settings.unused
    if env.actions.continuous:
        unused = {"table_decay": "continuous actions"} | unused
    else:
        unused = unused | dict.fromkeys(("init.std", "action_scale_lr"), "discrete actions")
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


_OF_THE_POLICY = ("net", "normalize_observations", "init.output_scale", "init.bias")


def inherit(settings: Settings, typed: set[str]) -> Settings:
    """With the saved run's settings that describe its policy."""
    if settings.init.origin is None:
        if settings.init.checkpoint != "last":
            raise UsageError(
                "init.checkpoint needs a saved run. Add init.from=DIR, or remove init.checkpoint."
            )
        return settings
    saved, net = read_checkpoint(_origin_directory(settings)).settings, settings.net
    # A saved run's word alone is never enough to import code.
    if saved.net.target and (saved.net.target, saved.net.kwargs) != (net.target, net.kwargs):
        raise UsageError(
            f"The saved policy is a {saved.net.target!a}. To start from it, set net._target_ to that "
            f"class{f', with the arguments {saved.net.kwargs!a}' if saved.net.kwargs else ''}."
        )
    _refuse_other_policy(settings.values(), saved.values(), typed)
    tree, theirs = to_dict(settings), to_dict(saved)
    tree["net"] = theirs["net"] | {"compiled": net.compiled}
    tree["normalize_observations"] = saved.normalize_observations
    own: Tree = {
        "from": str(typed_path(settings.init.origin)),
        "checkpoint": settings.init.checkpoint,
    }
    own["reset_std"] = settings.init.reset_std or "init.std" in typed
    tree["init"] = theirs["init"] | own | ({"std": settings.init.std} if own["reset_std"] else {})
    if saved.has_critic and "critic.hidden" not in typed:
        tree["critic"]["hidden"] = saved.critic.hidden
    return parse_settings(tree)


def _refuse_other_policy(ours: Values, theirs: Values, typed: set[str]) -> None:
    """Typed settings would otherwise be ignored."""
    if "net" in typed and ours["net.name"] != "auto":
        typed = typed | {"net.hidden", "net.activation", "net._target_"}
        typed |= (
            {"net.name"}
            if {"gru", "conv", "table"} & {ours["net.name"], theirs["net.name"]}
            else set()
        )
    for key in sorted(typed - {"net.compiled"}, key=lambda key: (key != "net.name", key)):
        if key.startswith(_OF_THE_POLICY) and ours.get(key) != theirs.get(key):
            raise UsageError(
                f"The saved policy has {key.removesuffix('.name')}={spelled(theirs.get(key))}, "
                f"and init.from keeps it. Remove the setting that makes it {spelled(ours.get(key))}."
            )


def with_origins(runs: Sequence[Run], envs: EnvCatalogue) -> list[Run]:
    """Record the policy that each run will start from, if it has not started. It must fit."""

    @functools.cache
    def opened(directory: Path, which: str) -> tuple[dict[str, Any], str | None]:
        origin = read_checkpoint(directory).choose(which)
        facts = {"directory": str(directory), "episodes": origin.episodes, "digest": origin.digest}
        return facts, origin.spaces

    @functools.cache
    def version(named: str) -> str:
        """Of all the seeds there, so that the runs which start from them are one configuration."""
        paths = [
            path for path in run_paths(Path(named)) or [Path(named)] if (path / CHECKPOINT).exists()
        ]
        digests = "".join(opened(path, "last")[0]["digest"] for path in paths)
        return hashlib.sha256(digests.encode()).hexdigest()[:8]

    def recorded(run: Run) -> Run:
        if not (init := run.settings.init).origin or run.has_checkpoint:
            return run
        started_from, spaces = opened(
            directory := _origin_directory(run.settings), str(init.checkpoint)
        )
        check_spaces_fit(
            spaces, envs(run.settings.env, run.variables).spaces, shown_path(directory)
        )
        learner = run.record.learner | {f"{DATA}init.from": version(init.origin)}
        record = replace(run.record, started_from=started_from, learner=learner)
        return dataclasses.replace(run, record=record)

    return list(map(recorded, runs))


def _origin_directory(settings: Settings) -> Path:
    """The run that `init.from` names, or of a setting's seeds, the one with this run's seed."""
    root = typed_path(str(settings.init.origin))
    for folder in (root, root / f"seed_{settings.seed}"):
        if (folder / CHECKPOINT).exists():
            return folder
    if len(paths := run_paths(root)) == 1:
        return paths[0]
    named = f"init.from={shown_path(root)}"
    if not paths:
        raise UsageError(f"{named} holds no pgrun run.")
    if setting_folder(paths[0]) == root:
        raise UsageError(
            f"{named} has no checkpoint for seed {settings.seed}. Use its seeds, or start every seed "
            f"from one run, such as {shown_path(paths[0])}"
        )
    raise UsageError(
        f"{named} holds several settings. Name one run, or one setting's folder of seeds, such as "
        f"{shown_path(setting_folder(paths[0]))}"
    )
