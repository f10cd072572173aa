"""`quiet=True`: no banner, progress or results. Failures, notices and users' own prints still show."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from pgrun.text import say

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
