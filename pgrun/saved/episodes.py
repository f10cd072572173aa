"""Play a saved policy's test episodes."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from pgrun.config.schema import SUCCESS
from pgrun.envs.catalogue import EnvFacts
from pgrun.errors import UsageError
from pgrun.kernels.randomness import TESTING
from pgrun.plugins.generators import repeatable_numerics
from pgrun.reports import statistics
from pgrun.rollout.base import Request
from pgrun.rollout.batch import find_faults
from pgrun.saved.restore import restore, rollout_for
from pgrun.store.checkpoint import Checkpoint
from pgrun.system.processes import Cores
from pgrun.text import shown_path

# The most to play in one go, which bounds the memory that their steps take.
_EPISODES_AT_ONCE, _VALUES_AT_ONCE = 50, 10**8


class Outcomes(NamedTuple):
    """Of each episode."""

    returns: np.ndarray
    info: dict[str, np.ndarray]  # NaN where an episode had no such value

    @classmethod
    def of(cls, env: EnvFacts, returns: np.ndarray, info: np.ndarray) -> "Outcomes":
        columns = zip(env.info_keys, info.T, strict=True)
        given = {key: values for key, values in columns if not np.isnan(values).all()}
        if SUCCESS in given:
            given[SUCCESS] = np.nan_to_num(given[SUCCESS])
        return cls(returns, given)

    def counting_success(self) -> "Outcomes":
        """An environment may give `is_success` only when it is true."""
        return self._replace(info={SUCCESS: np.zeros(len(self.returns))} | self.info)

    @property
    def info_means(self) -> dict[str, float]:
        return {key: float(np.nanmean(values)) for key, values in self.info.items()}

    def as_json(self) -> dict[str, Any]:
        spread = Spread.of(self.returns)
        return {
            "mean_return": spread.mean,
            "std_return": spread.std,
            "interval": spread.interval,
            "info": self.info_means,
            "returns": self.returns.tolist(),
        }


class Spread(NamedTuple):
    mean: float
    std: float | None  # the sample's standard deviation, from two values on
    interval: list[float] | None  # the mean's, at 95%

    @classmethod
    def of(cls, values: np.ndarray) -> "Spread":
        bounds = statistics.interval(values, statistics.STATISTICS["mean"])
        std = float(values.std(ddof=1)) if len(values) > 1 else None
        return cls(float(values.mean()), std, None if np.isnan(bounds[0]) else bounds.tolist())


def play_policy(
    saved: Checkpoint, env: EnvFacts, episodes: int, greedy: bool, cores: Cores
) -> Outcomes:
    settings, returns, info = saved.settings, [], []
    at_once = min(
        _VALUES_AT_ONCE // (env.values_per_step * env.likely_length) + 1, _EPISODES_AT_ONCE
    )
    with (
        repeatable_numerics(settings.uses_torch),
        contextlib.closing(rollout_for(saved, restore(saved, env), env, cores, greedy)) as rollout,
    ):
        for done in range(0, episodes, at_once):
            count = min(at_once, episodes - done)
            played = rollout.play(Request.for_one_run(TESTING, settings.seed, done, count))
            if faults := find_faults(played, np.zeros(1), np.array([done])):
                raise UsageError(f"{shown_path(saved.path)}: {faults[0]}")
            returns.append(played.episode_returns)
            info.append(played.info)
    return Outcomes.of(env, np.concatenate(returns), np.concatenate(info))
