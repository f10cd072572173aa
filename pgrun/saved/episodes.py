"""Play test episodes: a saved policy's, and those of the rules that it is measured against."""

import contextlib
import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from pgrun.config.schema import ENDLESS_STEPS, SUCCESS
from pgrun.envs.actions import ActionAdapter
from pgrun.envs.catalogue import EnvFacts, is_known_stateless
from pgrun.envs.instance import Instance
from pgrun.envs.making import layers
from pgrun.envs.observations import as_number
from pgrun.kernels.randomness import TESTING, derived_seed
from pgrun.messages import UsageError
from pgrun.plugins.generators import repeatable_numerics, saved_globals, seed_globals
from pgrun.plugins.imports import locate
from pgrun.reports import statistics
from pgrun.rollout.base import Request, endless_episode, episode_keys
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


Given = str | Callable[[Any], Any]  # "random", a function, or its name


class Rule(NamedTuple):
    name: str
    function: Callable[[Any], Any] | None  # from an observation to an action; None plays at random

    @classmethod
    def of(cls, given: Given) -> "Rule":
        if callable(given):
            return cls(getattr(given, "__name__", type(given).__name__), given)
        if given == "random":
            return cls(given, None)
        if not {":", "."} & {*given} or not callable(function := locate(given)):
            raise UsageError(
                f"Cannot evaluate against {given}. Name random, or a function, as in my_rules:reorder."
            )
        return cls(given, function)


def rules_of(given: Iterable[Given]) -> list[Rule]:
    """With names that differ, even for several lambdas."""
    rules: list[Rule] = []
    for rule in map(
        Rule.of, {one if isinstance(one, str) else id(one): one for one in given}.values()
    ):
        is_taken = any(other.name == rule.name for other in rules)
        rules.append(rule._replace(name=f"{rule.name} {len(rules) + 1}") if is_taken else rule)
    return rules


def play_rule(rule: Rule, saved: Checkpoint, env: EnvFacts, episodes: int) -> Outcomes:
    """On the episodes that `play_policy` plays: the environment gets the same seeds, in the same order."""
    settings, results = saved.settings, []
    with (
        repeatable_numerics(settings.uses_torch),
        contextlib.closing(Instance(settings, env, saved.environment_state)) as instance,
    ):
        player = _RulePlayer(rule, env, instance)
        request = Request.for_one_run(TESTING, settings.seed, 0, episodes)
        for index in range(episodes):
            results.append(player.play(*map(int, episode_keys(request, 0, index))))
    table = np.array(results)
    if not np.isfinite(table[:, 0]).all():
        raise UsageError(f"Under {rule.name}, an episode's return was not a finite number.")
    return Outcomes.of(env, table[:, 0], table[:, 1:])


class _RulePlayer:
    def __init__(self, rule: Rule, env: EnvFacts, instance: Instance) -> None:
        self._rule, self._env, self._instance = rule, env, instance
        self._adapter = ActionAdapter(env.action_space)
        self._space = copy.deepcopy(env.action_space)
        # A rule's random draws must not change the environment's, if it may use the global generators.
        self._is_guarded = rule.function and not all(map(is_known_stateless, layers(instance.env)))

    def play(self, env_key: int, action_key: int) -> list[float]:
        """The episode's return, then its logged values."""
        instance, env, rewards = self._instance, self._env, list[float]()
        self._space.seed(action_key >> 33)
        observation, info = instance.reset(env_key)
        for t in range(env.max_episode_steps or ENDLESS_STEPS):
            allowed = instance.mask(observation, info) if env.has_mask else None
            put_back = saved_globals() if self._is_guarded else None
            if put_back or (self._rule.function and not t):
                seed_globals(derived_seed(action_key, TESTING, t))
            action = self._choose(observation, allowed)
            if put_back:
                put_back()
            observation, reward, terminated, truncated, info = instance.env.step(action)
            rewards.append(as_number(reward))
            if terminated or truncated:
                break
        else:
            if not env.max_episode_steps:
                raise endless_episode()
        return [instance.episode_return(rewards), *instance.read_info(info)]

    def _choose(self, observation: Any, allowed: np.ndarray | None) -> Any:
        if self._rule.function:
            return self._checked(self._rule.function(observation), allowed)
        flat, lowest = self._adapter.flatten(self._space.sample()), self._env.actions.mapping["low"]
        if allowed is not None:
            for choice, flags in enumerate(np.split(allowed, self._env.actions.first_logits[1:])):
                flat[choice] = lowest[choice] + self._space.np_random.choice(np.flatnonzero(flags))
        return self._adapter.unflatten(flat)

    def _checked(self, action: Any, allowed: np.ndarray | None) -> Any:
        """A rule may do only what the policy may."""
        bounds, first_logits = self._env.actions.mapping, self._env.actions.first_logits
        choices = len(first_logits)
        try:
            flat = self._adapter.flatten(action).reshape(len(bounds))
        except (TypeError, ValueError, LookupError):
            flat = np.full(len(bounds), np.nan)
        within = flat.clip(bounds["low"], bounds["high"])
        if not (abs(flat - within) <= 1e-6 * abs(within)).all() or (flat[:choices] % 1).any():
            problem = f"is not in {self._env.action_space}"
        elif (
            allowed is not None
            and not allowed[first_logits + (flat - bounds["low"])[:choices].astype(int)].all()
        ):
            problem = "the mask forbids in that state"
        else:
            return self._adapter.unflatten(within)
        raise UsageError(" ".join(f"{self._rule.name} chose {action!r}, which {problem}.".split()))
