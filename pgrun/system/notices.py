"""One-line remarks for the user, from deep inside training and from whichever process that is."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar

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
