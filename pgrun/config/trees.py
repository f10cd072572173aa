"""Settings as plain nested mappings, and as dotted keys."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Tree = dict[str, Any]
Values = dict[str, Any]  # by dotted key


def flat_items(tree: Mapping[Any, Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    """Every leaf under its dotted key. Other keys go in brackets, so that 0 and "0" stay apart."""
    for key, value in tree.items():
        if isinstance(key, str) and "." not in key and "[" not in key:
            name = f"{parent}.{key}" if parent else key
        else:
            name = f"{parent}[{key!r}]"
        # Inside kwargs, an empty mapping is an argument like any other.
        if isinstance(value, dict) and (value or ".kwargs" not in parent):
            yield from flat_items(value, name)
        else:
            yield name, value


def leaves(key: str, value: Any) -> Values:
    return dict(flat_items(value, key)) if isinstance(value, dict) else {key: value}


def escaped(value: Any) -> Any:
    """With text that OmegaConf will not take for an interpolation."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    # `\${` is text, and backslashes just before that count in pairs.
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def assigned(tree: Tree, key: str, value: Any, prefix: str = "") -> Tree:
    """A copy with this value set, as Hydra would set it, but a hundred times sooner.

    A `prefix` of + or ++ may add the key, and ~ deletes it. Raises LookupError if it is missing.
    """
    return _with(tree, key.split("."), value, prefix)


def _with(node: Any, path: Sequence[Any], value: Any, prefix: str) -> Any:
    if not path:
        if not (isinstance(node, dict) and isinstance(value, dict)):
            return value
        for name, item in value.items():  # mappings merge
            node = _with(node, [name], item, prefix)
        return node
    name, *rest = path
    if isinstance(node, list) and name.isdecimal():
        node, name = list(node), int(name)
    elif isinstance(node, dict | None):
        node = dict(node or {})
        if prefix.startswith("+"):
            node.setdefault(name)
    else:
        raise KeyError(name)
    if prefix == "~" and not rest:
        del node[name]
    else:
        node[name] = _with(node[name], rest, value, prefix)
    return node
