"""The entry points. Each command imports only what it needs, since imports are most of a short run."""

import argparse
import gc
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from pgrun.cli.options import COMMANDS, command_parser, train_parser
from pgrun.errors import UsageError, suggest
from pgrun.plugins.imports import working_directory_importable
from pgrun.system.processes import imports_are_done, prepare_process

if TYPE_CHECKING:
    from pgrun.runner.results import RunResult

_FAILED, _REFUSED = 1, 2
_ANALYSES = {
    "eval": "pgrun.cli.evaluate:evaluate_typed",
    "report": "pgrun.reports.sweep:report",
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
        if arguments and arguments[0] in COMMANDS:
            options = command_parser(arguments[0]).parse_intermixed_args(arguments[1:])
            return _run_command(arguments[0], options)
        return _status(_train(arguments))
    except UsageError as error:
        print(f"pgrun: {error}", file=sys.stderr)
        return _REFUSED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return _FAILED
    except PermissionError as error:
        print(f"pgrun: Cannot open {error.filename}: {error.strerror}.", file=sys.stderr)
        return _REFUSED


def _train(arguments: Sequence[str]) -> "list[RunResult]":
    options = train_parser().parse_intermixed_args(list(arguments))
    if (word := next(iter(options.settings), "")).isalpha():
        raise UsageError(
            f"{word} is neither a command nor a key=value setting. {suggest(word, COMMANDS)}"
        )

    with working_directory_importable():
        from pgrun.runner.train import show_settings, train

        if options.cfg:
            show_settings(options)
            return []
        return train(options, fresh_process=True)


def _status(results: "Sequence[RunResult]") -> int:
    return 0 if all(result.status == "finished" for result in results) else _FAILED


def _run_command(command: str, options: argparse.Namespace) -> int:
    with working_directory_importable():
        if command == "resume":
            from pgrun.runner.resume import resume

            return _status(resume(options))
        analyse = pkgutil.resolve_name(_ANALYSES[command])
        imports_are_done()
        analyse(**vars(options))
        return 0
