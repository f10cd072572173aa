"""`pgrun.train`: the training command, called with Python's own values."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pgrun.caller import quietly
from pgrun.cli.options import train_parser
from pgrun.cli.python_values import arguments_for, dotted, plain, swept_values
from pgrun.envs.making import id_for
from pgrun.errors import UsageError
from pgrun.runner.results import RunResult
from pgrun.runner.train import show_settings, train

# Advice that is meant for the command line, and what it comes to in Python.
_IN_PYTHON = [
    (r"are typed as \+env.kwargs.NAME=VALUE", 'go in the settings, as {"env.kwargs.NAME": value}'),
    (r"(?<=in |se )env=gym env\.id=(\S*[^\s.])", r'env="\1"'),
    (r"(?<=as |se )env\.id=(\S+)$", r'env="\1"'),
    (r"Add it as (\+\S+)=…", r'Add it with the key "\1".'),
    (r"--config-(dir|name)\b", r"config_\1"),
    (r"Add -m\.", "Pass sweep= too."),
    (r"See pgrun --help\.", "docs/settings.md lists them."),
    (
        r"^([\w.]+)=(\[.*\]) is not allowed: it must be (?!a list).*",
        r'\g<0> To try each value, pass sweep={"\1": \2}.',
    ),
]


def train_from_python(
    settings: Mapping[str, Any] | Sequence[str],
    sweep: Mapping[str, Any] | None,
    env: Any,
    quiet: bool,
    config_dir: str | os.PathLike[str] | None,
    config_name: str | None,
) -> list[RunResult]:
    given, typed = (settings, []) if isinstance(settings, Mapping) else ({}, _typed(settings))
    options = train_parser().parse_intermixed_args(typed)
    options.config_dir = os.fspath(config_dir) if config_dir else options.config_dir
    options.config_name = config_name or options.config_name
    if not isinstance(sweep, Mapping | None):
        raise UsageError('sweep takes a mapping, such as {"lr": [1e-3, 3e-3]}.')
    try:
        fixed = _with_env_id({key: [value] for key, value in dotted(given)})
        fixed |= _with_env_id({} if env is None else {"env": [env]})
        swept = _with_env_id({key: swept_values(key, each) for key, each in dotted(sweep or {})})
        options.settings += arguments_for(fixed | swept)
        options.multirun = options.multirun or bool(swept)
        if options.cfg:
            show_settings(options)
            return []
        with quietly(quiet):
            results = train(options, fresh_process=False)
    except UsageError as error:
        raise UsageError(str(error) if typed else in_python(str(error))) from None
    # Hydra does not count a key with one value as swept.
    single = {key: plain(values[0], key) for key, values in swept.items() if len(values) == 1}
    return [dataclasses.replace(result, swept=result.swept | single) for result in results]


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


def in_python(message: str) -> str:
    for typed, python in _IN_PYTHON:
        message = re.sub(typed, python, message)
    return message
