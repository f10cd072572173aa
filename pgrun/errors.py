"""The error that users are meant to read."""

import difflib
import sys
from collections.abc import Iterable

from pgrun.text import for_shell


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
