"""Say what is wrong with a setting, in one line, from the schema whose top class is `root`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import inspect as schema

from pgrun.errors import suggest


def explain(root: type, message: str, tree: Mapping[str, Any]) -> str:
    """Restate msgspec's complaint in terms of the key that the user typed."""
    problem, _, place = message.partition(" - at `$")
    path = re.findall(r"\.(\w+)", place.partition("[")[0])
    kind: Any = schema.type_info(root)
    value: Any = tree
    for name in path:
        kind = next(entry.type for entry in kind.fields if entry.encode_name == name)
        value = value[name]
    if match := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", problem):
        key = ".".join([*path, match[2]])
        if match[1].startswith("missing"):
            return f"The setting {key} is missing."
        return unknown_setting(root, key)
    choices = map(str, kind.values) if isinstance(kind, schema.LiteralType) else ()
    hint = suggest(str(value), choices, otherwise="")
    return f"{'.'.join(path)}={value} is not allowed: it must be {_describe(kind)}. {hint}".strip()


def unknown_setting(root: type, key: str) -> str:
    def keys(kind: Any, prefix: str) -> Iterator[str]:
        for entry in getattr(kind, "fields", ()):
            yield prefix + entry.encode_name
            yield from keys(entry.type, f"{prefix}{entry.encode_name}.")

    hint = suggest(key, ["experiment", *keys(schema.type_info(root), "")], "See pgrun --help.")
    return f"There is no setting {key}. {hint}"


def _describe(kind: Any) -> str:
    match kind:
        case schema.Metadata():
            return str((kind.extra_json_schema or {})["description"])
        case schema.UnionType():
            return ", or ".join(map(_describe, kind.types))
        case schema.LiteralType():
            return f"one of {', '.join(map(str, kind.values))}"
        case schema.IntType():
            return f"a whole number from {kind.ge} to {kind.le:,}"
        case schema.FloatType(gt=0):
            return "a finite number above 0"
        case schema.FloatType(ge=0):
            return "a number from 0 to 1" if kind.le == 1 else "a finite number, 0 or more"
        case schema.ListType():
            return f"a list such as [a,b], each item {_describe(kind.item_type)}"
        case schema.FloatType():
            return "a finite number"
        case schema.BoolType():
            return "true or false"
        case schema.NoneType():
            return "null"
        case schema.StrType():
            return "text"
    return "a mapping of names to values"
