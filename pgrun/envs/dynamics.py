"""An environment as plain functions, which pgrun can compile and Gymnasium can step."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from pgrun.envs import masks
from pgrun.envs.action_spaces import ActionAdapter
from pgrun.envs.parameters import with_changes
from pgrun.errors import UsageError

ObservationSpace = gym.spaces.Box | gym.spaces.Discrete


@dataclasses.dataclass(frozen=True, eq=False)
class Dynamics:
    """The arguments are flat arrays, and results go into them in place.

    reset(state, rng) starts an episode from a zeroed state.
    step(state, action, rng) advances it, and returns (reward, terminated).
    observe(state, observation) writes what the policy sees.
    mask(state, allowed) clears the flags of the actions that are forbidden.

    With `parameters`, which gives their defaults, every function takes them as a last argument.
    `logged` names entries of the state that are logged at each episode's end.
    """

    reset: Callable[..., None]
    step: Callable[..., tuple[float, bool]]
    observe: Callable[..., None]
    state_size: int
    parameters: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    mask: Callable[..., None] | None = None
    logged: Mapping[str, int] = dataclasses.field(default_factory=dict)


class DynamicsEnv(gym.Env[Any, Any]):
    """The same functions, uncompiled, as a Gymnasium environment."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(
        self,
        dynamics: Dynamics,
        observation_space: ObservationSpace,
        action_space: gym.Space[Any],
        draw: Callable[..., np.ndarray] | None = None,
        /,
        render_mode: str | None = None,
        **changes: Any,
    ) -> None:
        self.dynamics, self._draw, self.render_mode = dynamics, draw, render_mode
        self.observation_space, self.action_space = observation_space, action_space
        self._actions = ActionAdapter(action_space)
        self.state, self._rng = np.zeros(dynamics.state_size), np.zeros(1, np.uint64)
        self.parameters = with_changes(dynamics.parameters, changes)
        named: Any = collections.namedtuple("Parameters", self.parameters)  # type: ignore[misc]
        self._last_arguments = [named(**self.parameters)] if self.parameters else []

    @np.errstate(over="ignore")  # random streams wrap around by design
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._rng[0] = self.np_random.integers(2**64, dtype=np.uint64)
        self.state[:] = 0
        self._in_place(self.dynamics.reset, self._rng)
        return self._observation(), self._info()

    @np.errstate(over="ignore")
    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        flat = self._actions.flatten(action)
        result: Any = self.dynamics.step(self.state, flat, self._rng, *self._last_arguments)
        if not (isinstance(result, tuple) and len(result) == 2 and result[1] in (False, True)):
            raise UsageError(f"step must return (reward, terminated), and it returned {result!r}.")
        reward, terminated = result
        return self._observation(), float(reward), bool(terminated), False, self._info()

    def rehearse(self) -> None:
        """One step as Python, where a mistake gives a plain error in the user's own file."""
        self.reset(seed=0)
        self.action_space.seed(0)
        self.step(self.action_space.sample())

    def render(self) -> Any:
        return self._draw(self.state, *self._last_arguments) if self._draw else None

    def _observation(self) -> Any:
        space: Any = self.observation_space
        flat = np.zeros(space.shape, np.float32).ravel()
        self._in_place(self.dynamics.observe, flat)
        if isinstance(space, gym.spaces.Discrete):
            if flat[0] % 1 or not space.contains(int(flat[0])):
                raise UsageError(f"observe wrote {flat[0]:g}, which is not in {space}.")
            return int(flat[0])
        observation = flat.astype(space.dtype)
        if space.dtype.kind != "f" and (observation != flat).any():  # a kernel would not cast it
            raise UsageError(
                f"observe wrote a number that {space.dtype} cannot hold. Use a float32 Box."
            )
        return observation.reshape(space.shape)

    def _info(self) -> dict[str, Any]:
        info: dict[str, Any] = {k: float(self.state[at]) for k, at in self.dynamics.logged.items()}
        if self.dynamics.mask:
            allowed = np.ones(self._actions.actions.logits, bool)
            self._in_place(self.dynamics.mask, allowed)
            info[masks.KEY] = allowed.astype(np.int8)
        return info

    def _in_place(self, function: Callable[..., Any], array: np.ndarray) -> None:
        if function(self.state, array, *self._last_arguments) is not None:
            raise UsageError(
                f"{function.__name__} must write into the array that it is given, and return nothing."
            )


def register(
    env_id: str,
    dynamics: Dynamics,
    observation_space: ObservationSpace,
    action_space: gym.Space[Any],
    draw: Callable[..., np.ndarray] | None = None,
    **spec: Any,
) -> None:
    """Register `dynamics` with Gymnasium; pgrun then trains on it through the compiled path.

    `draw(state)` may return an RGB image, for videos. `spec` goes to `gymnasium.register`:
    `max_episode_steps` and `reward_threshold`, say.
    """
    if not isinstance(observation_space, ObservationSpace):
        raise TypeError("Compiled dynamics need a Box or a Discrete observation space.")
    for name, index in dynamics.logged.items():
        if index not in range(dynamics.state_size):
            raise ValueError(f"logged gives {name} the index {index}, which is not in the state.")

    def make(**kwargs: Any) -> DynamicsEnv:
        return DynamicsEnv(dynamics, observation_space, action_space, draw, **kwargs)

    gym.register(env_id, make, **spec)
