"""An environment as plain functions, which pgrun can compile and Gymnasium can step."""

import collections
import dataclasses
import keyword
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from pgrun.envs.actions import MASK_KEY, ActionAdapter
from pgrun.kernels.link import Function, inlined
from pgrun.messages import UsageError, suggest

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
            info[MASK_KEY] = allowed.astype(np.int8)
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


_KINDS = {"b": "true or false", "i": "a whole number", "f": "a number"}
_DTYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}


def with_changes(defaults: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Each value takes its default's type, so that changing it compiles nothing."""
    for name in changes.keys() - defaults.keys():
        known = suggest(name, defaults) if defaults else "It has none."
        raise UsageError(f"The environment has no parameter {name}. {known}")
    return {
        name: _like(name, default, changes.get(name, default)) for name, default in defaults.items()
    }


def _like(name: str, default: Any, value: Any) -> Any:
    example = np.asarray(default)
    if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
        raise UsageError(f"Rename the parameter {name!r}, which cannot be read as an attribute.")
    if example.dtype.kind not in _DTYPES:
        raise UsageError(f"The parameter {name} must be a number, a boolean or an array.")
    dtype: np.dtype[Any] = np.dtype(_DTYPES[example.dtype.kind])
    if example.ndim and dtype.kind == "b":  # Numba's records cannot hold an array of those
        dtype = np.dtype(np.int64)
    try:
        given = np.asarray(value)
        with np.errstate(invalid="ignore"):
            typed = given.astype(dtype)
        fits = given.dtype.kind in _DTYPES and given.ndim == example.ndim and (typed == given).all()
    except (TypeError, ValueError, OverflowError):
        fits = False
    if not fits:
        each = f"a {example.ndim}-dimensional list, each item " * bool(example.ndim)
        raise UsageError(
            f"env.kwargs.{name} must be {each}{_KINDS[dtype.kind]}, as its default is."
        )
    typed.flags.writeable = False
    return typed if typed.ndim else typed.item()


def as_record(values: Mapping[str, Any]) -> np.ndarray:
    """One NumPy record, whose fields compiled code reads as attributes."""
    arrays = {name: np.asarray(value) for name, value in values.items()}
    dtype = np.dtype([(name, a.dtype, a.shape) for name, a in arrays.items()], align=True)
    return np.array([tuple(arrays.values())], dtype)


class Adapted(NamedTuple):
    """Each function takes `parameters` first, as plain bytes, so that its type never varies."""

    functions: dict[str, Function]  # reset, step, observe and mask
    parameters: np.ndarray  # one record


def adapt(dynamics: Dynamics, observation_space: spaces.Space[Any], states: int) -> Adapted:
    record = as_record(dynamics.parameters or {"unused": 0})
    functions = {
        name: _passing(function, record.dtype) if dynamics.parameters else _dropping(function)
        for name in ("reset", "step", "observe", "mask")
        if (function := getattr(dynamics, name))
    }
    if isinstance(observation_space, spaces.Discrete):
        functions["observe"] = _discrete(functions["observe"], int(observation_space.start), states)
    return Adapted({"mask": _allow_all} | functions, record)


def _passing(function: Function, dtype: np.dtype[Any]) -> Function:
    @inlined
    def call(parameters: np.ndarray, *arrays: np.ndarray) -> Any:
        return function(*(arrays + (parameters.view(dtype)[0],)))  # noqa: RUF005 (for Numba)

    return call


def _dropping(function: Function) -> Function:
    @inlined
    def call(parameters: np.ndarray, *arrays: np.ndarray) -> Any:
        return function(*arrays)

    return call


def _discrete(observe: Function, start: int, states: int) -> Function:
    """One-hot, or if `states` says how many there are, numbered from 0."""

    @inlined
    def call(parameters: np.ndarray, state: np.ndarray, observation: np.ndarray) -> None:
        observe(parameters, state, observation[:1])
        index, observation[0] = observation[0] - start, 0
        if not (0 <= index < (states or len(observation)) and index == int(index)):
            raise ValueError("observe wrote a number that is not in the Discrete observation space")
        observation[0 if states else int(index)] = index if states else 1

    return call


@inlined
def _allow_all(parameters: np.ndarray, state: np.ndarray, allowed: np.ndarray) -> None:
    pass
