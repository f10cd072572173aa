"""How pgrun speaks to whoever called it: the command's user, or a Python program."""

import contextlib
import difflib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from pgrun.text import for_shell, say


class UsageError(Exception):
    """Something the user can put right. The command line prints it as one line."""


def suggest(wrong: str, choices: Iterable[str], otherwise: str | None = None) -> str:
    """Name the choice nearest to `wrong`. When none is near, say `otherwise`, or list them all."""
    choices = sorted(choices)
    if nearest := difflib.get_close_matches(wrong, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from {', '.join(choices)}." if otherwise is None else otherwise


def missing_extra(what: str, extra: str) -> UsageError:
    command = f'{for_shell(sys.executable)} -m pip install -e ".[{extra}]"'
    return UsageError(f"{what} needs the {extra} extra. In pgrun's folder, run: {command}")


def to_stderr(text: str) -> None:
    print(text, file=sys.stderr)


class Caller(NamedTuple):
    is_command: bool = False  # then pgrun is all that has run in this process
    is_quiet: bool = False
    take_notice: Callable[[str], None] = to_stderr


caller = ContextVar("caller", default=Caller())  # noqa: B039 (it is immutable)


@contextlib.contextmanager
def called(**changes: Any) -> Iterator[None]:
    """Within the block, the `Caller` has these fields."""
    token = caller.set(caller.get()._replace(**changes))
    try:
        yield
    finally:
        caller.reset(token)


def announce(text: str) -> None:
    """Settings, progress and results, which `quiet=True` leaves out."""
    if not caller.get().is_quiet:
        say(text)


def notify(text: str) -> None:
    """A one-line remark that always shows, from however deep and in whichever process."""
    caller.get().take_notice(text)


def advice(command: str, python: str) -> str:
    """What to type, in the caller's own terms."""
    return command if caller.get().is_command else python


def option(name: str) -> str:
    return advice(f"--{name.replace('_', '-')}", name)


def environment(env_id: str) -> str:
    return advice(f"env.id={env_id}", f'env="{env_id}"')
