"""`pgrun export`: a policy as one file that runs without pgrun."""

import io
import json
import logging
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import yaml
from gymnasium import spaces
from torch import Tensor, nn

from pgrun.envs.actions import options_of
from pgrun.envs.observations import Path, Space, leaves_of
from pgrun.messages import UsageError, missing_extra
from pgrun.saved.trained_policy import TrainedPolicy, load_policy
from pgrun.store.files import write_whole
from pgrun.text import shown_path, typed_path

_MOST_PRINTED = 40
# Which part of a space some columns of a flat observation, action or mask hold: name, path, start,
# stop and encoding; and `shape`, or `first`, the value of the first column.
Columns = dict[str, Any]


class _Exported(nn.Module):
    """Takes and gives batches in the spaces' own shapes, where a space is a single array."""

    def __init__(self, policy: TrainedPolicy, greedy: bool) -> None:
        super().__init__()
        self.policy, self.greedy = policy, greedy
        seen, space = policy.observation_space, policy.action_space
        self.states = (
            range(seen.start, seen.start + seen.n) if isinstance(seen, spaces.Discrete) else None
        )
        self.action_shape = space.shape
        self.is_integer = space.shape is not None and np.dtype(space.dtype).kind != "f"
        self.register_buffer("is_whole", torch.tensor(policy.actions.mapping["whole"].tolist()))
        self.output_names = ["action", *["next_memory"] * bool(policy.memory_size)]

    def forward(
        self, observation: Tensor, action_mask: Tensor | None = None, memory: Tensor | None = None
    ) -> Any:
        if not self.policy.env["action_mask"]:  # inputs come by position
            action_mask, memory = None, action_mask
        if self.states and self.policy.env["as_index"]:
            observation = (observation[:, None] - self.states.start).float()
        elif self.states:
            observation = (
                observation[:, None] == torch.arange(self.states.start, self.states.stop)
            ).float()
        result = self.policy(observation, self.greedy, action_mask, memory)
        actions, memory = result if self.policy.memory_size else (result, None)
        if self.action_shape is None:  # a Tuple or Dict may hold an integer Box
            actions = torch.where(self.get_buffer("is_whole"), actions.round(), actions)
        else:
            actions = actions.reshape(-1, *self.action_shape)
        actions = actions.round().long() if self.is_integer else actions
        return actions if memory is None else (actions, memory)

    def columns(self) -> dict[str, list[Columns]]:
        """Of each input and output that is flat, rather than in its space's own shape."""
        policy, columns = self.policy, {}
        if not isinstance(policy.observation_space, spaces.Box | spaces.Discrete):
            columns["observation"] = observation_columns(policy.observation_space)
        if policy.env["action_mask"]:
            columns["action_mask"] = mask_columns(policy.action_space)
        if self.action_shape is None:
            columns["action"] = action_columns(policy.action_space)
        return columns

    def example(self) -> dict[str, Tensor]:
        shape = self.policy.observation_shape
        inputs = {
            "observation": torch.zeros(2, dtype=torch.int64)
            if self.states
            else torch.zeros(2, *shape)
        }
        if self.policy.env["action_mask"]:
            inputs["action_mask"] = torch.ones(2, self.policy.actions.logits, dtype=torch.bool)
        if self.policy.memory_size:
            inputs["memory"] = torch.zeros(2, self.policy.memory_size)
        return inputs


def export(directory: str, output: str, greedy: bool, checkpoint: str | None, trust: bool) -> None:
    path = typed_path(output)
    if path.suffix not in (".pt2", ".onnx"):
        raise UsageError(f"--output {output} must end in .pt2 or .onnx.")
    policy = load_policy(directory, checkpoint or "last", trust).requires_grad_(False)
    module = _Exported(policy, greedy).eval()
    inputs, batch = module.example(), torch.export.Dim("batch")
    program = torch.export.export(
        module, tuple(inputs.values()), dynamic_shapes=[{0: batch}] * len(inputs)
    )
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # these hold this machine's paths
    # JSON turns every key into text, so the settings are there as YAML too.
    env_yaml, columns = yaml.safe_dump(policy.env, sort_keys=False), module.columns()
    about = json.dumps(
        {"env": policy.env, "env_yaml": env_yaml, "greedy": greedy, "columns": columns},
        default=repr,
        skipkeys=True,
    )
    write_whole(
        path,
        _onnx(program, list(inputs), module.output_names, about)
        if path.suffix == ".onnx"
        else _pt2(program, about),
    )

    def described(tensor: Tensor) -> str:
        shape = ", ".join(["batch", *map(str, tensor.shape[1:])])
        return f"{str(tensor.dtype).removeprefix('torch.')} [{shape}]"

    wrappers = [
        f"{w['_target_']}({', '.join(f'{k}={v!r}' for k, v in w['kwargs'].items())})"
        for w in policy.env["wrappers"]
    ]
    print(f"Wrote        {shown_path(path)} ({'greedy' if greedy else 'sampling'})")
    for name, tensor in inputs.items():
        flattened = ", from gymnasium.spaces.flatten" * (name == "observation" and name in columns)
        print(f"Input        {name}: {described(tensor)}{flattened}")
        _print_columns(columns.get(name, []))
    order = ": discrete actions first, then continuous ones" * (module.action_shape is None)
    result = module(*inputs.values())
    print(f"Output       action: {described(result[0] if policy.memory_size else result)}{order}")
    _print_columns(columns.get("action", []))
    if policy.memory_size:
        print(
            f"Output       next_memory: {described(result[1])}. Each episode's first memory is zeros"
        )
    print(f"Environment  {policy.env['id']} {policy.env['kwargs'] or ''}".rstrip())
    print(
        f"Wrappers     {', '.join(wrappers) + ', which you must apply too' if wrappers else 'none'}"
    )


def _print_columns(parts: list[Columns]) -> None:
    for part in parts[:_MOST_PRINTED]:
        start, stop, how = part["start"], part["stop"], part["encoding"]
        if "first" in part:
            how += f" for {part['first']} to {part['first'] + stop - start - 1}"
        elif len(part.get("shape", ())) > 1:
            how += f", {part['shape']} row by row"
        print(f"{'':15}{f'{start}:{stop}':<9} {part['name']}{': ' * bool(part['name'])}{how}")
    if len(parts) > _MOST_PRINTED:
        print(f"{'':15}and {len(parts) - _MOST_PRINTED:,} more, which the file lists")


def _pt2(program: torch.export.ExportedProgram, about: str) -> bytes:
    content = io.BytesIO()
    torch.export.save(program, content, extra_files={"pgrun.json": about})
    return content.getvalue()


def _onnx(
    program: torch.export.ExportedProgram, inputs: list[str], outputs: list[str], about: str
) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            converted: Any = torch.onnx.export(
                program, input_names=inputs, output_names=outputs, verbose=False
            )
    except ModuleNotFoundError:
        raise missing_extra("ONNX export", "onnx") from None
    converted.model.metadata_props["pgrun"] = about
    return converted.model_proto.SerializeToString()


def observation_columns(space: Space) -> list[Columns]:
    """In the order of `gymnasium.spaces.flatten`."""

    def parts() -> Iterator[tuple[Path, int, Columns]]:
        for path, leaf in leaves_of(space):
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                yield from _each_option(path, leaf, "one-hot")
            elif isinstance(leaf, spaces.Box | spaces.MultiBinary):
                yield _as_is(path, leaf)
            else:
                yield path, spaces.flatdim(leaf), {"encoding": "gymnasium.spaces.flatten"}

    return _numbered(parts())


def action_columns(space: Space) -> list[Columns]:
    """Discrete parts first, then each Box."""
    leaves = sorted(leaves_of(space), key=lambda pair: isinstance(pair[1], spaces.Box))
    return _numbered(_as_is(path, leaf) for path, leaf in leaves)


def mask_columns(space: Space) -> list[Columns]:
    """Of an action space: a flag for each option of each discrete part."""
    choices = [(path, leaf) for path, leaf in leaves_of(space) if not isinstance(leaf, spaces.Box)]
    return _numbered(part for path, leaf in choices for part in _each_option(path, leaf, "flags"))


def _as_is(path: Path, leaf: Space) -> tuple[Path, int, Columns]:
    shape = leaf.shape or ()
    return path, math.prod(shape), {"encoding": "as is", "shape": list(shape)}


def _each_option(path: Path, leaf: Space, encoding: str) -> Iterator[tuple[Path, int, Columns]]:
    for index, options in zip(np.ndindex(leaf.shape or ()), options_of(leaf), strict=True):
        yield (*path, *index), len(options), {"encoding": encoding, "first": options.start}


def _numbered(parts: Iterable[tuple[Path, int, Columns]]) -> list[Columns]:
    numbered, start = [], 0
    for path, width, details in parts:
        name = "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in path)
        place = {"name": name.removeprefix("."), "path": list(path)}
        numbered.append(place | {"start": start, "stop": start + width} | details)
        start += width
    return numbered
