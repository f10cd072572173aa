"""What the three kinds of rollout have in common."""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np

from pgrun.config.schema import MAX_BATCH_VALUES
from pgrun.envs.catalogue import EnvFacts
from pgrun.errors import UsageError
from pgrun.policy.mlp import Mlp
from pgrun.policy.policy import Policy
from pgrun.rollout.batch import Batch

Allocator = Callable[[tuple[int, ...], Any], Any]


class Rollout(abc.ABC):
    def __init__(self, policy: Policy, env: EnvFacts, greedy: bool = False) -> None:
        self.policy, self.env = policy, env
        self.space = (env.actions.options, env.actions.mapping, greedy)

    @abc.abstractmethod
    def play(self, schedule: np.ndarray, purpose: int) -> Batch:
        """Play each episode of `schedule` (see `acting.py`) to its end. Rows are sorted by run."""

    def close(self) -> None:  # noqa: B027
        pass

    def network(self, convert: Callable[[Any], Any]) -> tuple[Any, ...]:
        """The policy as the kernels take it, with `convert` applied to each tensor."""
        policy, mlp = self.policy, self.policy.network
        assert isinstance(mlp, Mlp)
        return (
            convert(policy.parameters.values),
            mlp.layers,
            mlp.activation,
            policy.log_std_columns.start,
            convert(policy.normaliser.shift),
            convert(policy.normaliser.scale),
        )

    def step_arrays(self, rows: int, empty: Allocator = np.empty) -> tuple[Any, ...]:
        """Room for observations, actions, outputs and rewards."""
        widths = (self.env.observation_size, self.env.actions.size, self.env.actions.outputs)
        return *(empty((rows, width), np.float32) for width in widths), empty((rows,), np.float32)

    def check_growth(self, steps: int) -> None:
        """Call before making up to four times the room, when episodes have outgrown `steps`."""
        if steps * self.env.values_per_step > MAX_BATCH_VALUES // 4:
            raise UsageError(
                f"A batch passed {steps:,} steps with episodes still going. Lower env.max_episode_steps."
            )

    def books(self, episodes: int, empty: Allocator = np.empty) -> tuple[Any, ...]:
        """What `episode_loop.play_together` keeps for each episode. The first four are results."""
        assert self.env.dynamics
        return (
            empty((episodes,), np.int64),
            empty((episodes,), np.float64),
            empty((episodes,), np.bool_),
            empty((episodes, self.env.observation_size), np.float32),
            empty((episodes, self.env.dynamics.state_size), np.float64),
            empty((episodes, 2, 1), np.uint64),
            empty((episodes, self.env.actions.size), np.float64),
            empty((episodes,), np.int64),
        )
