"""The Python interface: its arguments, checked and turned into what the commands take."""

import enum
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pgrun.cli.main import train_or_show
from pgrun.cli.options import train_parser
from pgrun.config.command import Axis, Override
from pgrun.config.schema import MAX_RUNS, unknown_setting
from pgrun.config.trees import escaped
from pgrun.envs.making import id_for
from pgrun.messages import UsageError
from pgrun.plugins.digests import import_name
from pgrun.plugins.imports import open_working_directory
from pgrun.runner.results import RunResult
from pgrun.store.directory import existing, find_runs

_KEY = re.compile(r"\+{0,2}[A-Za-z_][\w./@-]*", re.ASCII)


def train(
    settings: Mapping[str, Any] | Sequence[str],
    sweep: Mapping[str, Any] | None,
    env: Any,
    config_dir: str | os.PathLike[str] | None,
    config_name: str | None,
) -> list[RunResult]:
    given, typed = (settings, []) if isinstance(settings, Mapping) else ({}, _typed(settings))
    if not isinstance(sweep, Mapping | None):
        raise UsageError('sweep takes a mapping, such as {"lr": [1e-3, 3e-3]}.')
    fixed = _with_env_id({key: [value] for key, value in _dotted(given)})
    fixed |= _with_env_id({} if env is None else {"env": [env]})
    swept = _with_env_id({key: _listed(key, values) for key, values in _dotted(sweep or {})})

    overrides: list[Override] = []
    for key, values in (fixed | swept).items():
        # The user's own code decides which of these exist, so the config does not list them.
        has_class = "." in key and f"{key.partition('.')[0]}._target_" in fixed | swept
        is_new = has_class or re.search(r"\.(kwargs|env_set)\b", key)
        name = key.lstrip("+")
        prefix = "++" if is_new else key.removesuffix(name)
        choices = [Override.of(name, escaped(_plain(value, key)), prefix) for value in values]
        listed = ",".join(choice.typed for choice in choices)
        overrides.append(Axis(name, None, listed, prefix, choices) if key in swept else choices[0])

    options = train_parser().parse_intermixed_args(typed)
    options.config_dir = os.fspath(config_dir) if config_dir else options.config_dir
    options.config_name = config_name or options.config_name
    options.multirun = options.multirun or bool(swept)
    open_working_directory()  # a notebook's own class may import a module beside it at any time
    return train_or_show(options, overrides)


def evaluate(
    runs: Any, changes: Any, against: Any, episodes: int, greedy: bool, checkpoint: str, trust: bool
) -> list[dict[str, Any]]:
    from pgrun.saved import evaluation
    from pgrun.saved.episodes import rules_of

    if not 1 <= episodes <= 1_000_000 or episodes % 1:
        raise UsageError("episodes must be a whole number from 1 to 1,000,000.")
    if not isinstance(changes, Mapping):
        raise UsageError(
            'pgrun.evaluate takes changes as a mapping, such as {"env.kwargs.size": 8}.'
        )
    candidates = []
    for given in [runs] if isinstance(runs, str | os.PathLike) else runs:
        if is_trusted := trust or isinstance(given, RunResult):  # which the caller has just trained
            open_working_directory()
        candidates += evaluation.candidates_among(find_runs(existing(given)), is_trusted)
    rules = rules_of([against] if isinstance(against, str) or callable(against) else against)
    task = {key.lstrip("+"): _plain(value, key) for key, value in _dotted(changes)}
    test = evaluation.Test(task, rules, int(episodes), greedy, checkpoint)
    results, errors = evaluation.evaluate(candidates, test)
    for error in errors.values():
        raise error
    return [
        {"directory": one.run.path, "seed": one.run.settings.seed} | one.as_json()
        for one in results
    ]


def _typed(arguments: object) -> list[str]:
    if isinstance(arguments, Iterable) and not isinstance(arguments, str):
        listed = list(arguments)
        if all(isinstance(argument, str) for argument in listed):
            return listed
    raise UsageError(
        'pgrun.train takes a mapping, such as {"gamma": 0.98}, or a list, such as '
        '["env=cartpole", "gamma=0.98"]. An environment goes in env=.'
    )


def _with_env_id(choices: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """`env` may hold pgrun's own names for environments. Anything else becomes `env.id`."""
    envs = choices.get("env", [])
    names = [env for env in envs if isinstance(env, str) and not re.search(r"-v\d+$|[:@]", env)]
    if len(names) == len(envs):
        return choices
    if names:
        raise UsageError(
            f"sweep cannot mix the name {names[0]} with ids, classes or functions. Give its id."
        )
    ids = [env if isinstance(env, str) else id_for(env) for env in envs]
    return {key: values for key, values in choices.items() if key != "env"} | {"env.id": ids}


def _dotted(tree: Mapping[Any, Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting under its dotted key. A mapping that is one of the kwargs stays whole."""
    for name, value in tree.items():
        key = f"{parent}.{name}" if parent else str(name)
        if not (isinstance(name, str) and _KEY.fullmatch(key)):
            raise UsageError(unknown_setting(key))
        if isinstance(value, Mapping) and ".kwargs." not in key:
            yield from _dotted(value, key)
        else:
            yield key, value


def _listed(key: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise UsageError(f'sweep needs several values for {key}, as in sweep={{"{key}": [a, b]}}.')
    listed = list(itertools.islice(values, MAX_RUNS + 1))
    if not 0 < len(listed) <= MAX_RUNS:
        raise UsageError(f"sweep needs from 1 to {MAX_RUNS:,} values for {key}.")
    return listed


def _plain(value: Any, key: str) -> Any:
    """In the types that config.yaml holds: None, bool, int, float, str, list and dict."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, enum.Enum):
        return _plain(value.value, key)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping) and all(
        isinstance(_plain(name, key), str | int | float) for name in value
    ):
        return {_plain(name, key): _plain(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item, key) for item in value]
    if callable(value) and key.endswith(("._target_", "env.wrappers")):
        if name := import_name(value):
            return name.replace(":", ".")
        inside = (
            ", or apply it inside the function that you pass as env" if "wrappers" in key else ""
        )
        raise UsageError(f"The value of {key} cannot be imported. Move it to a module{inside}.")
    if hasattr(type(value), "tolist") and type(listed := value.tolist()) is not type(value):
        return _plain(listed, key)
    fix = "Use text, numbers, lists, and mappings whose keys are text or numbers."
    if key.lstrip("+").startswith("env.kwargs"):
        fix = "Bind it to the environment, as in env=functools.partial(MyEnv, name=value)."
    raise UsageError(
        f"{key} holds a {type(value).__name__}, which cannot be saved as a setting. {fix}"
    )
