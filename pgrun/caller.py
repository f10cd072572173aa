"""Who called pgrun, and how to speak to them: the command's user, or a Python program."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from pgrun.text import say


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
