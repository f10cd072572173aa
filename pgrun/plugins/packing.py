"""Plain Python values, arrays and tensors as bytes, without pickle: reading them runs no code."""

import collections
import functools
import random
import sys
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

_COLLECTIONS: dict[str, Callable[[Any], Any]] = {
    "list": list, "tuple": tuple, "set": set, "frozenset": frozenset,
}  # fmt: skip
_MAPPINGS: dict[str, Callable[[Any], Any]] = {
    "dict": dict, "OrderedDict": collections.OrderedDict, "Counter": collections.Counter,
}  # fmt: skip
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_namedtuple: Callable[..., Any] = functools.cache(collections.namedtuple)
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class UnsavableError(TypeError):
    pass


def pack(value: Any, device: str = "cpu") -> np.ndarray:
    """Tensors on the run's `device` come back on `unpack`'s. Those kept off it stay on the CPU."""
    return np.frombuffer(msgspec.msgpack.encode(_tagged(value, device)), np.uint8)


def unpack(packed: np.ndarray, device: str = "cpu") -> Any:
    return _untagged(msgspec.msgpack.decode(packed.tobytes()), device)


def _tagged(value: Any, device: str) -> Any:
    """What MessagePack would not give back as it was becomes a list: its kind, then its parts."""
    torch, tag = sys.modules.get("torch"), functools.partial(_tagged, device=device)
    if value is None or type(value) in (bool, float, str, bytes):
        return value
    if type(value) is int:
        return value if abs(value) < 2**63 else ["int", hex(value)]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, value.dtype.str, value.shape, value.tobytes()]
    if torch and isinstance(value, torch.Tensor):
        raw = value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
        kind = "host tensor" if value.is_cpu and device != "cpu" else "tensor"
        return [kind, str(value.dtype).removeprefix("torch."), tuple(value.shape), raw]
    if type(value) in _MAPPINGS.values():
        return [
            type(value).__name__,
            [[tag(key), tag(item)] for key, item in value.items()],
        ]
    if type(value) is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return ["defaultdict", value.default_factory.__name__, tag(dict(value))]  # type: ignore[union-attr]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["namedtuple", type(value).__name__, value._fields, [*map(tag, value)]]
    if torch and isinstance(value, torch.Generator) and value.device.type == "cpu":
        return ["torch.Generator", tag(value.get_state())]
    if type(value) in _COLLECTIONS.values():
        return [type(value).__name__, [*map(tag, value)]]
    if isinstance(value, collections.deque):
        return ["deque", [*map(tag, value)], value.maxlen]
    if isinstance(value, np.random.Generator):
        return ["Generator", tag(value.bit_generator.state)]
    if isinstance(value, np.random.RandomState):
        return ["RandomState", tag(value.get_state())]
    if type(value) is random.Random:
        return ["Random", tag(value.getstate())]
    raise UnsavableError(f"a {type(value).__name__}")


def _untagged(value: Any, device: str) -> Any:
    untag = functools.partial(_untagged, device=device)
    match value:
        case ["int", digits]:
            return int(digits, 16)
        case ["array" | "scalar" as kind, dtype, shape, raw]:
            array = np.frombuffer(raw, dtype).reshape(shape).copy()
            return array if kind == "array" else array[()]
        case ["tensor" | "host tensor" as place, dtype, shape, raw]:
            import torch

            data = torch.from_numpy(np.frombuffer(raw, np.uint8).copy())
            kind = vars(torch)[dtype]
            tensor = data.view(kind).reshape(shape) if raw else torch.empty(shape, dtype=kind)
            return tensor.to(device) if place == "tensor" else tensor
        case [kind, items] if kind in _MAPPINGS:
            return _MAPPINGS[kind]({untag(key): untag(item) for key, item in items})
        case ["defaultdict", factory, tagged]:
            return collections.defaultdict(_FACTORIES[factory], untag(tagged))
        case ["namedtuple", name, fields, items]:
            return _namedtuple(name, tuple(fields))(*map(untag, items))
        case ["torch.Generator", tagged]:
            state = untag(tagged)
            return sys.modules["torch"].Generator().set_state(state.cpu())
        case ["deque", items, maxlen]:
            return collections.deque(map(untag, items), maxlen)
        case ["Generator", tagged] if (state := untag(tagged))["bit_generator"] in _BIT_GENERATORS:
            bits = getattr(np.random, state["bit_generator"])()
            bits.state = state
            return np.random.Generator(bits)
        case ["RandomState", tagged]:
            (legacy := np.random.RandomState()).set_state(untag(tagged))
            return legacy
        case ["Random", tagged]:
            (generator := random.Random()).setstate(untag(tagged))
            return generator
        case [kind, items]:
            return _COLLECTIONS[kind](map(untag, items))
    return value
