"""pgrun: REINFORCE experiments, many seeds at a time."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pgrun.messages import UsageError, called, to_stderr
from pgrun.plugins.imports import guarded_path
from pgrun.version import VERSION

if TYPE_CHECKING:
    from pgrun.runner.results import RunResult
    from pgrun.saved.trained_policy import TrainedPolicy

__version__ = VERSION
__all__ = ["UsageError", "evaluate", "load", "report", "train"]

# One for each process, since a forked child would inherit a lock that nobody is left to release.
_turns: "dict[int, threading.RLock]" = {}

# The imports wait until they are needed: `pgrun --help` must not pay for torch.


@contextlib.contextmanager
def _taking_turns(quiet: bool = False) -> Iterator[None]:
    """Hydra, torch and Numba keep state for the whole process."""
    turn = _turns.setdefault(os.getpid(), threading.RLock())
    with turn, guarded_path(), called(is_quiet=quiet, take_notice=functools.cache(to_stderr)):
        yield


def train(
    settings: Mapping[str, Any] | Sequence[str] = (),
    *,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    env: str | Callable[..., Any] | None = None,
    quiet: bool = False,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str | None = None,
) -> "list[RunResult]":
    """Train, and return a result for each run.

    `settings` is a mapping, such as {"gamma": 0.98}, or a list of the command line's arguments.
    `sweep` gives several values for some keys, and every combination is trained.
    `env` is a Gymnasium class, a function that makes an environment, or an id.

    Bad settings raise UsageError. A run that fails has status "failed" and an `error`.
    Calls from several threads take turns.
    """
    with _taking_turns(quiet):
        from pgrun.cli import python

        return python.train(settings, sweep, env, config_dir, config_name)


def report(runs: Any, **options: Any) -> Any:
    """Compare the results of `train`, or run directories, as `pgrun report` does."""
    with guarded_path():
        from pgrun.reports.report import report_from_python

        return report_from_python(runs, **options)


def load(
    directory: str | os.PathLike[str], checkpoint: str | int = "last", trust: bool = False
) -> "TrainedPolicy":
    """A run's policy: "last", "best", or the one kept at an episode number.

    It needs no environment. A network of your own is imported only with `trust=True`.
    """
    with guarded_path():
        from pgrun.saved.trained_policy import load_policy

        return load_policy(directory, str(checkpoint), trust)


def evaluate(
    runs: Any,
    changes: Mapping[str, Any] | None = None,
    *,
    against: Any = (),
    episodes: int = 100,
    greedy: bool = False,
    checkpoint: str | int = "last",
    trust: bool = False,
) -> list[dict[str, Any]]:
    """Play fresh episodes as `pgrun eval` does, and return what it saves for each run.

    `runs` are results of `train`, or directories. `changes` are `env.*` settings by dotted key.
    `against` lists "random" and functions from an observation to an action.
    """
    with _taking_turns(quiet=True):
        from pgrun.cli import python

        return python.evaluate(
            runs, changes or {}, against, episodes, greedy, str(checkpoint), trust
        )
