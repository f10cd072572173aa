"""Play test episodes: a saved policy's, and those of the rules that it is measured against."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pgrun.config.schema import SUCCESS, Settings
from pgrun.envs.actions import ActionAdapter
from pgrun.envs.catalogue import EnvFacts
from pgrun.envs.instance import Instance
from pgrun.kernels.each import take
from pgrun.kernels.randomness import TESTING, derived_seed
from pgrun.messages import UsageError
from pgrun.plugins.generators import (
    repeatable_numerics,
    saved_globals,
    seed_globals,
    users_variables_preserved,
)
from pgrun.plugins.imports import locate
from pgrun.policy.distribution import Sampler
from pgrun.reports import statistics
from pgrun.rollout.base import Request, episode_keys
from pgrun.rollout.batch import Batch, empty_batch, find_faults
from pgrun.rollout.gym_episode import Episode
from pgrun.saved.restore import restore, rollout_for
from pgrun.store.checkpoint import Checkpoint
from pgrun.system.processes import Cores
from pgrun.text import shown_path

# The most to play in one go, which bounds the memory that their steps take.
_EPISODES_AT_ONCE, _VALUES_AT_ONCE = 50, 10**7


class Outcomes(NamedTuple):
    """Of each episode."""

    returns: np.ndarray
    lengths: np.ndarray
    info: dict[str, np.ndarray]  # NaN where an episode had no such value

    @classmethod
    def of(cls, env: EnvFacts, batches: Iterable[Batch]) -> "Outcomes":
        parts = [(batch.episode_returns, batch.lengths, batch.info) for batch in batches]
        returns, lengths, info = map(np.concatenate, zip(*parts, strict=True))
        columns = zip(env.info_keys, info.T, strict=True)
        given = {key: values for key, values in columns if not np.isnan(values).all()}
        if SUCCESS in given:
            given[SUCCESS] = np.nan_to_num(given[SUCCESS])
        return cls(returns, lengths, given)

    def counting_success(self) -> "Outcomes":
        """An environment may give `is_success` only when it is true."""
        return self._replace(info={SUCCESS: np.zeros(len(self.returns))} | self.info)

    @property
    def info_means(self) -> dict[str, float]:
        return {key: float(np.nanmean(values)) for key, values in self.info.items()}

    @property
    def are_alike(self) -> bool:
        """Then they may be one episode over and over, and have no spread to give an interval."""
        return len(self.returns) > 1 and not np.ptp(self.returns)

    def as_json(self) -> dict[str, Any]:
        return {
            "mean_return": float(self.returns.mean()),
            "std_return": float(self.returns.std(ddof=1)) if len(self.returns) > 1 else None,
            "interval": None if self.are_alike else interval_of_mean(self.returns),
            "mean_length": float(self.lengths.mean()),
            "info": self.info_means,
            "returns": self.returns.tolist(),
        }


def interval_of_mean(values: np.ndarray) -> list[float] | None:
    bounds = statistics.interval(values, statistics.STATISTICS["mean"])
    return None if np.isnan(bounds[0]) else bounds.tolist()


def play_policy(
    saved: Checkpoint, env: EnvFacts, episodes: int, greedy: bool, cores: Cores
) -> Outcomes:
    def batches() -> Iterable[Batch]:
        lengths = list[int]()
        while (done := len(lengths)) < episodes:
            longest = max(lengths, default=env.max_episode_steps or math.inf)
            fitting = max(int(_VALUES_AT_ONCE / (env.values_per_step * longest)), 1)
            count = min(fitting, _EPISODES_AT_ONCE, episodes - done)
            played = rollout.play(Request.for_one_run(TESTING, saved.settings.seed, done, count))
            if faults := find_faults(played, np.zeros(1), np.array([done])):
                raise UsageError(f"{shown_path(saved.path)}: {faults[0]}")
            lengths += played.lengths.tolist()
            yield played

    with (
        repeatable_numerics(saved.settings.uses_torch),
        contextlib.closing(rollout_for(saved, restore(saved, env), env, cores, greedy)) as rollout,
    ):
        return Outcomes.of(env, batches())


Given = str | Callable[..., Any]  # "random", a function or a class, or its name


class Rule(NamedTuple):
    name: str
    function: Callable[[Any], Any] | None  # from an observation to an action; None plays at random

    @classmethod
    def of(cls, given: Given) -> "Rule":
        if given == "random":
            return cls(given, None)
        function = locate(given) if isinstance(given, str) and {":", "."} & {*given} else given
        if not callable(function := function() if isinstance(function, type) else function):
            raise UsageError(
                f"Cannot evaluate against {given}. Name random, or a function, as in my_rules:reorder."
            )
        name = given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)
        return cls(name, function)


def rules_of(given: Iterable[Given]) -> list[Rule]:
    """With names that differ, even for several lambdas."""
    rules: list[Rule] = []
    distinct = {one if isinstance(one, str) else id(one): one for one in given}
    for rule in map(Rule.of, distinct.values()):
        is_taken = any(other.name == rule.name for other in rules)
        rules.append(rule._replace(name=f"{rule.name} {len(rules) + 1}") if is_taken else rule)
    return rules


def play_rule(rule: Rule, saved: Checkpoint, env: EnvFacts, episodes: int) -> Outcomes:
    """On the episodes that `play_policy` plays: the environment gets the same seeds, in the same order."""
    with RuleEpisode(rule, saved.settings, env, saved.environment_state) as episode:
        outcomes = Outcomes.of(env, map(episode.play, range(episodes)))
    if not np.isfinite(outcomes.returns).all():
        raise UsageError(f"Under {rule.name}, an episode's return was not a finite number.")
    return outcomes


def keeps_unsaved_state(settings: Settings, env: EnvFacts) -> bool:
    """Whether a second episode is another on a new instance, which has all that a checkpoint would."""
    with users_variables_preserved(), RuleEpisode(Rule.of("random"), settings, env) as episode:
        episode.play(0)
        state, in_turn = episode.instance.state(), episode.play(1)
    with (
        users_variables_preserved(),
        RuleEpisode(Rule.of("random"), settings, env, state) as episode,
    ):
        return not are_same([in_turn, episode.play(1)])


def are_same(episodes: Sequence[Batch]) -> bool:
    return len({(one.observations.tobytes(), one.rewards.tobytes()) for one in episodes}) == 1


class RuleEpisode(Episode, contextlib.ExitStack):
    """A rule takes the network's place, on an instance that is open for the length of the block."""

    def __init__(
        self, rule: Rule, settings: Settings, env: EnvFacts, saved: np.ndarray | None = None
    ) -> None:
        contextlib.ExitStack.__init__(self)
        sampler = Sampler(env.actions.options, env.actions.mapping, False)
        super().__init__(env, sampler, empty_batch(env, 1, 1))
        self._rule, self._settings, self._saved = rule, settings, saved
        self._adapter, self._space = (
            ActionAdapter(env.action_space),
            copy.deepcopy(env.action_space),
        )

    def __enter__(self) -> "RuleEpisode":
        with contextlib.ExitStack() as stack:
            stack.enter_context(repeatable_numerics(self._settings.uses_torch))
            self.instance = Instance(self._settings, self._env, self._saved)
            stack.callback(self.instance.close)
            self.push(stack.pop_all())
        return self

    def play(self, index: int, start: int | None = None) -> Batch:
        """`start` takes the environment's seed from another episode."""
        request = Request.for_one_run(TESTING, self._settings.seed, 0, 1)
        env_key = int(episode_keys(request, 0, index if start is None else start)[0])
        self._action_key = int(episode_keys(request, 0, index)[1])
        self._space.seed(self._action_key >> 33)
        self.reset(self.instance, (env_key, self._action_key))
        while self.step():
            pass
        return take(self.buffer, np.arange(self.row), np.arange(1))

    def _observe(self, observation: Any, info: Any) -> None:
        super()._observe(observation, info)
        self._observation = observation

    def _drawing(self, buffer: Batch) -> Callable[[int], bool]:
        return self._choose

    def _choose(self, _: int) -> bool:
        row = self.buffer.t[self.row] = self.row
        allowed, rule = self.buffer.allowed[row], self._rule.function
        if not rule:
            self._bounded[:] = self._at_random(allowed)
            return True
        # A rule's random draws must not change the environment's, if it may use the global generators.
        put_back = None if self._env.is_gymnasium_only else saved_globals()
        if put_back or not row:
            seed_globals(derived_seed(self._action_key, TESTING, row))
        if not row and hasattr(rule, "reset"):
            rule.reset()
        self._bounded[:] = self._checked(rule(self._observation), allowed)
        if put_back:
            put_back()
        return True

    def _at_random(self, allowed: np.ndarray) -> np.ndarray:
        flat, actions = self._adapter.flatten(self._space.sample()), self._env.actions
        for part, flags in enumerate(
            np.split(allowed, actions.first_logits[1:]) if allowed.size else ()
        ):
            flat[part] = actions.mapping["low"][part] + self._space.np_random.choice(
                flags.nonzero()[0]
            )
        return flat

    def _checked(self, action: Any, allowed: np.ndarray) -> np.ndarray:
        """A rule may do only what the policy may."""
        bounds, first_logits = self._env.actions.mapping, self._env.actions.first_logits
        try:
            flat = self._adapter.flatten(action).reshape(len(bounds))
        except (TypeError, ValueError, LookupError):
            flat = np.full(len(bounds), np.nan)
        within = flat.clip(bounds["low"], bounds["high"])
        options = (flat - bounds["low"])[: len(first_logits)]
        if not (abs(flat - within) <= 1e-6 * abs(within)).all() or (options % 1).any():
            problem = f"is not in {self._env.action_space}"
        elif allowed.size and not allowed[first_logits + options.astype(int)].all():
            problem = "the mask forbids in that state"
        else:
            return within
        raise UsageError(" ".join(f"{self._rule.name} chose {action!r}, which {problem}.".split()))
