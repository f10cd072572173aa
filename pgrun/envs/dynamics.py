"""An environment as three plain functions, which pgrun can compile and Gymnasium can step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from pgrun.envs.action_spaces import ActionAdapter
from pgrun.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Dynamics:
    """All arguments are flat arrays, and results go into them in place.

    reset(state, rng) starts an episode from a zeroed state.
    step(state, action, rng) advances it, and returns (reward, terminated).
    observe(state, observation) writes what the policy sees.
    """

    reset: Callable[[np.ndarray, np.ndarray], None]
    step: Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[float, bool]]
    observe: Callable[[np.ndarray, np.ndarray], None]
    state_size: int


class DynamicsEnv(gym.Env[np.ndarray, Any]):
    """The same functions, uncompiled, as a Gymnasium environment."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(
        self,
        dynamics: Dynamics,
        observation_space: gym.spaces.Box,
        action_space: gym.Space[Any],
        draw: Callable[[np.ndarray], np.ndarray] | None = None,
        render_mode: str | None = None,
    ) -> None:
        self.dynamics, self._draw, self.render_mode = dynamics, draw, render_mode
        self.observation_space, self.action_space = observation_space, action_space
        self._actions = ActionAdapter(action_space)
        self.state, self._rng = np.zeros(dynamics.state_size), np.zeros(1, np.uint64)

    @np.errstate(over="ignore")  # random streams wrap around by design
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._rng[0] = self.np_random.integers(2**64, dtype=np.uint64)
        self.state[:] = 0
        _in_place(self.dynamics.reset, self.state, self._rng)
        return self._observation(), {}

    @np.errstate(over="ignore")
    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        result: Any = self.dynamics.step(self.state, self._actions.flatten(action), self._rng)
        if not (isinstance(result, tuple) and len(result) == 2 and result[1] in (False, True)):
            raise UsageError(f"step must return (reward, terminated), and it returned {result!r}.")
        reward, terminated = result
        return self._observation(), float(reward), bool(terminated), False, {}

    def rehearse(self) -> None:
        """One step as Python, where a mistake gives a plain error in the user's own file."""
        self.reset(seed=0)
        self.action_space.seed(0)
        self.step(self.action_space.sample())

    def render(self) -> Any:
        return self._draw(self.state) if self._draw else None

    def _observation(self) -> np.ndarray:
        flat = np.zeros(gym.spaces.flatdim(self.observation_space), np.float32)
        _in_place(self.dynamics.observe, self.state, flat)
        observation = flat.astype(self.observation_space.dtype)
        if (
            observation.dtype.kind != "f" and (observation != flat).any()
        ):  # a kernel would not cast it
            raise UsageError(
                f"observe wrote a number that is no {observation.dtype}. Use a float32 Box."
            )
        return observation.reshape(self.observation_space.shape or ())


def _in_place(function: Callable[..., Any], *arrays: np.ndarray) -> None:
    if function(*arrays) is not None:
        raise UsageError(
            f"{function.__name__} must write into the array that it is given, and return nothing."
        )


def register(
    env_id: str,
    dynamics: Dynamics,
    observation_space: gym.spaces.Box,
    action_space: gym.Space[Any],
    draw: Callable[[np.ndarray], np.ndarray] | None = None,
    **spec: Any,
) -> None:
    """Register `dynamics` with Gymnasium; pgrun then trains on it through the compiled path.

    `draw(state)` may return an RGB image, for videos. `spec` goes to `gymnasium.register`:
    `max_episode_steps` and `reward_threshold`, say.
    """
    if not isinstance(observation_space, gym.spaces.Box):
        raise TypeError("Compiled dynamics need a Box observation space. One-hot encode the rest.")

    def make(**kwargs: Any) -> DynamicsEnv:
        return DynamicsEnv(dynamics, observation_space, action_space, draw, **kwargs)

    gym.register(env_id, make, **spec)
