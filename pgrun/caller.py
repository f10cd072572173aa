"""What pgrun says to whoever called it: the command's user, or a Python program."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from pgrun.text import say

_receiver: ContextVar[Callable[[str], None]] = ContextVar("notices")


def notify(text: str) -> None:
    _receiver.get(lambda line: print(line, file=sys.stderr))(text)


@contextlib.contextmanager
def notices_to(receiver: Callable[[str], None]) -> Iterator[None]:
    token = _receiver.set(receiver)
    try:
        yield
    finally:
        _receiver.reset(token)


is_quiet = ContextVar("is_quiet", default=False)


def announce(text: str) -> None:
    if not is_quiet.get():
        say(text)


@contextlib.contextmanager
def quietly(quiet: bool) -> Iterator[None]:
    token = is_quiet.set(quiet)
    try:
        yield
    finally:
        is_quiet.reset(token)
