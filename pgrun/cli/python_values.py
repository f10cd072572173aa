"""Settings given as Python values, spelled as the arguments that Hydra reads back as those values."""

import enum
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from pgrun.config.schema import MAX_RUNS, Settings, unknown_setting
from pgrun.errors import UsageError
from pgrun.plugins.digests import import_name

_KEY = re.compile(r"\+{0,2}[A-Za-z_][\w./@-]*", re.ASCII)
# Text that needs no quotes, which would otherwise end up in the names of a sweep's folders.
_BARE = re.compile(r"(?!(null|true|false|inf|nan)\Z)[a-z_][\w./-]*", re.ASCII | re.IGNORECASE)
_DICT_KEY = re.compile(rf"{_BARE.pattern}( [\w./-]+)*", _BARE.flags)


def dotted(tree: Mapping[Any, Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting under its dotted key. A mapping that is one of the kwargs stays whole."""
    for name, value in tree.items():
        key = f"{parent}.{name}" if parent else str(name)
        if not (isinstance(name, str) and _KEY.fullmatch(key)):
            raise UsageError(unknown_setting(Settings, key))
        if isinstance(value, Mapping) and ".kwargs." not in key:
            yield from dotted(value, key)
        else:
            yield key, value


def swept_values(key: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise UsageError(f'sweep needs several values for {key}, as in sweep={{"{key}": [a, b]}}.')
    listed = list(itertools.islice(values, MAX_RUNS + 1))
    if not 0 < len(listed) <= MAX_RUNS:
        raise UsageError(f"sweep needs from 1 to {MAX_RUNS:,} values for {key}.")
    return listed


def arguments_for(choices: Mapping[str, Sequence[Any]]) -> list[str]:
    """From each key's values. More than one make a sweep."""
    arguments = []
    for key, values in choices.items():
        # The user's own code decides which of these exist, so the config does not list them.
        is_new = re.search(r"\.(kwargs|env_set)\b", key) or (
            "." in key and f"{key.partition('.')[0]}._target_" in choices
        )
        spelled = ",".join(_spelled(plain(value, key), key) for value in values)
        arguments.append(f"{'++' + key.lstrip('+') if is_new else key}={spelled}")
    return arguments


def plain(value: Any, key: str) -> Any:
    """In the types that config.yaml holds: None, bool, int, float, str, list and dict."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, enum.Enum):
        return plain(value.value, key)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return {plain(name, key): plain(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item, key) for item in value]
    if callable(value) and key.endswith(("._target_", "env.wrappers")):
        if name := import_name(value):
            return name.replace(":", ".")
        fix = "Apply it inside the function that you pass as env, or move" * ("wrappers" in key)
        raise UsageError(f"The value of {key} cannot be imported. {fix or 'Move'} it to a module.")
    if hasattr(type(value), "tolist") and type(listed := value.tolist()) is not type(value):
        return plain(listed, key)
    raise _unsavable(key, f"a {type(value).__name__}")


def _unsavable(key: str, what: str) -> UsageError:
    fix = (
        "Bind it to the environment, as in env=functools.partial(MyEnv, name=value)."
        if key.lstrip("+").startswith("env.kwargs")
        else "Use text, numbers, lists and mappings."
    )
    return UsageError(f"{key} holds {what}, which cannot be saved as a setting. {fix}")


def _spelled(value: Any, key: str) -> str:
    if isinstance(value, list):
        return f"[{','.join(_spelled(item, key) for item in value)}]"
    if isinstance(value, dict):
        pairs = (f"{_dict_key(name, key)}:{_spelled(item, key)}" for name, item in value.items())
        return f"{{{','.join(pairs)}}}"
    if not isinstance(value, str):
        return "null" if value is None else repr(value).lower()
    if _BARE.fullmatch(value):
        return value
    # To OmegaConf, `\${` is text, and backslashes just before that count in pairs.
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return QuotedString(escaped, Quote.single).with_quotes()


def _dict_key(name: Any, key: str) -> str:
    """Hydra's grammar has no quotes for these."""
    if isinstance(name, int | float):
        return _spelled(name, key)
    if not (isinstance(name, str) and _DICT_KEY.fullmatch(name)):
        raise _unsavable(key, f"the key {name!r}")
    return name
