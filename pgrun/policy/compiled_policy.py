"""A policy with the compiled MLP, as the kernels that act take it."""

from typing import NamedTuple

import numpy as np

from pgrun.kernels.link import inlined
from pgrun.policy.mlp_kernels import Mlp, forward
from pgrun.policy.normaliser import standardise

MOST_AT_ONCE = 32  # observations


class CompiledPolicy(NamedTuple):
    mlp: Mlp
    parameters: np.ndarray  # [runs, size]
    shift: np.ndarray  # the normaliser's
    scale: np.ndarray
    inputs: np.ndarray  # room for standardised observations


@inlined
def outputs_for(policy: CompiledPolicy, run: int, seen: np.ndarray, outputs: np.ndarray) -> None:
    if policy.shift.size:
        standardise(seen, policy.shift[run], policy.scale[run], policy.inputs)
        seen = policy.inputs[: len(seen)]
    forward(policy.mlp, policy.parameters[run], seen, outputs)
