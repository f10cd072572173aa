"""The command line. Each command imports only what it needs, since imports are most of a short run."""

import argparse
import functools
import gc
import os
import pkgutil
import re
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from pgrun.cli.options import COMMANDS, command_parser, train_parser
from pgrun.messages import UsageError, called, caller, suggest, to_stderr
from pgrun.plugins.imports import guarded_path
from pgrun.runner.painter import painter
from pgrun.system.processes import imports_are_done, prepare_process

if TYPE_CHECKING:
    from pgrun.config.command import Command
    from pgrun.runner.results import RunResult

_FAILED, _REFUSED = 1, 2
_FUNCTIONS = {
    "check": f"{__name__}:_check",
    "tune": f"{__name__}:_tune",
    "resume": f"{__name__}:_resume",
    "eval": f"{__name__}:_evaluate",
    "report": "pgrun.reports.report:report_command",
    "variance": "pgrun.saved.variance:compare_estimators",
    "export": "pgrun.saved.export:export",
}


def run_and_exit() -> NoReturn:
    prepare_process()
    status = main(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # a closed pipe, about which Python would complain on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # or Python would look through every object on the way out
    sys.exit(status)


def main(arguments: Sequence[str]) -> int:
    try:
        with guarded_path(), called(is_command=True, take_notice=functools.cache(to_stderr)):
            if arguments and arguments[0] in COMMANDS:
                options = command_parser(arguments[0]).parse_intermixed_args(arguments[1:])
                function = pkgutil.resolve_name(_FUNCTIONS[arguments[0]])
                if function.__module__ != __name__:
                    imports_are_done()
                results = function(**vars(options))
            else:
                results = train_or_show(train_parser().parse_intermixed_args(arguments))
        if isinstance(results, list):
            results = all(result.status == "finished" for result in results)
        return _FAILED if results is False else 0
    except UsageError as error:
        to_stderr(f"pgrun: {error}")
        return _REFUSED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return _FAILED
    except PermissionError as error:
        to_stderr(f"pgrun: Cannot open {error.filename}: {error.strerror}.")
        return _REFUSED


def _command_of(options: argparse.Namespace, more: Sequence[Any] = ()) -> "Command":
    if (word := next(iter(options.settings), "")).isalpha():
        raise UsageError(
            f"{word} is neither a command nor a key=value setting. {suggest(word, COMMANDS)}"
        )
    from pgrun.config.command import Command, parse_override

    overrides = [*map(parse_override, options.settings), *more]
    return Command(overrides, options.multirun, options.config_dir, options.config_name)


def train_or_show(options: argparse.Namespace, more: Sequence[Any] = ()) -> "list[RunResult]":
    """`more` holds overrides that are Python values already."""
    if options.resolve and not options.cfg:
        raise UsageError("--resolve works only with --cfg, as in --cfg hydra --resolve.")
    # A guess, since the settings are not composed yet. A wrong one costs only a little time.
    has_other_plan = re.search(r"\b(plot=false|cores=1\b|num_seeds=)", " ".join(options.settings))
    with painter(
        not (options.cfg or options.multirun or has_other_plan) and caller.get().is_command
    ) as paint:
        command = _command_of(options, more)
        from pgrun.runner.train import show_settings, train

        if not options.cfg:
            return train(command, paint=paint)
    show_settings(command, options.cfg, options.resolve)
    return []


def _check(same_as: str | None, **typed: Any) -> bool:
    from pgrun.runner.check import check

    return check(_command_of(argparse.Namespace(multirun=False, **typed)), same_as)


def _tune(
    on: Sequence[str], limit: int, to_continue: Sequence[Any] = (), **typed: Any
) -> "list[RunResult]":
    from pgrun.runner.tune import tune

    command = _command_of(argparse.Namespace(multirun=True, **typed), to_continue)
    return tune(command, on, limit, may_continue=bool(to_continue))


def _resume(directory: str, settings: Sequence[str], trust: bool) -> "list[RunResult]":
    from pgrun.config.command import Axis, Override, parse_override
    from pgrun.config.schema import OPERATIONAL
    from pgrun.config.trees import escaped
    from pgrun.runner.launchers import resume_with
    from pgrun.runner.resume import resume
    from pgrun.runner.study import RECIPE, unfinished_command
    from pgrun.runner.train import train
    from pgrun.store.directory import existing
    from pgrun.store.run import RACE

    root, overrides = existing(directory), list(map(parse_override, settings))
    if axis := next((override for override in overrides if isinstance(override, Axis)), None):
        raise UsageError(f"{axis.text} lists several values. Give one, with no comma in a number.")
    for_hydra = [override for override in overrides if override.is_hydras]
    changes = {o.key: None if o.value == "" else o.value for o in overrides if not o.is_hydras}
    here = Override.of("output_dir", escaped(str(root)))
    if (root / RACE).exists() and not (root / RECIPE).exists():
        study = trust and unfinished_command(root, trust)
        if not study or changes.keys() - {*OPERATIONAL} or "num_seeds" in changes:
            raise UsageError(
                f"{directory} holds a race that has not ended. To go on, it needs --trust, its saved "
                "command, and no change but to cores, device, plot or the launcher."
            )
        typed = command_parser("tune").parse_intermixed_args(study[1:])
        return _tune(**vars(typed), to_continue=[*overrides, here])
    if not changes and (study := unfinished_command(root, trust)):
        command = _command_of(train_parser().parse_intermixed_args(study), [*for_hydra, here])
        return train(command, may_continue=True)
    return (
        resume_with(for_hydra, root, changes, trust) if for_hydra else resume(root, changes, trust)
    )


def _evaluate(settings: Sequence[str], **options: Any) -> None:
    from pgrun.saved.eval_command import evaluate_command

    tasks: list[dict[str, Any]] = [{}]
    if settings:
        from pgrun.config.command import changes_listed  # which a plain eval need not wait for

        tasks = changes_listed(settings)
    imports_are_done()
    evaluate_command(tasks=tasks, **options)
