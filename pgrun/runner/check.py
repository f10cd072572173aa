"""`pgrun check`: play a few episodes by simple rules, and say whether the environment is sound."""

import contextlib
import dataclasses
import re
import time
import traceback
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from msgspec.structs import replace

from pgrun.config.command import Command
from pgrun.config.compose import Composer, own_hydra_state
from pgrun.config.schema import Settings
from pgrun.envs.actions import ActionAdapter
from pgrun.envs.catalogue import EnvCatalogue, EnvFacts
from pgrun.envs.making import make_env
from pgrun.messages import UsageError, to_stderr
from pgrun.plugins.generators import users_variables_preserved
from pgrun.rollout.batch import Batch, join
from pgrun.runner.destination import Destination
from pgrun.runner.plan import plan
from pgrun.saved.episodes import Rule, RuleEpisode, are_same
from pgrun.system.processes import with_variables
from pgrun.text import counted, number, say, table, titled
from pgrun.training import verdict

FAULT, WARNING = "Fault", "Warning"
_RANDOM = Rule.of("random")
# A rule plays until it passes any of these, but at least its least number of episodes.
_MOST_EPISODES, _MOST_VALUES, _MOST_SECONDS = 1000, 10**7, 1.0
_LEAST_TO_COMPARE, _ENDLESS = 20, 100_000

# Gymnasium's complaints, in plain words. None is for those that make no difference to pgrun.
_COMPLAINTS = {
    r"infinity|symmetric and normalized|unwrapped version|unconventional shape": None,
    r"low and high|maximum and minimum|not `np.uint8`|not in \[0, 255\]|share an object": None,
    # pgrun seeds more generators than the checker does, and tests for itself whether episodes repeat.
    r"super\(\).reset|random number generator|not equivalent|not equal|[dD]eterministic": None,
    r"not within the observation space|not in the observation space": "An observation is not in "
    "observation_space. Check its bounds, shape and dtype.",
}


class Line(NamedTuple):
    title: str
    text: str


@dataclasses.dataclass
class Subject:
    settings: Settings
    env: EnvFacts

    def play(self, rule: Rule, least: int) -> list[Batch]:
        episodes, values, began = list[Batch](), 0, time.perf_counter()
        with self.player(rule) as player:
            while len(episodes) < least or (
                len(episodes) < _MOST_EPISODES
                and values < _MOST_VALUES
                and time.perf_counter() - began < _MOST_SECONDS
            ):
                episodes.append(player.play(len(episodes)))
                values += episodes[-1].observations.size
        return episodes

    @contextlib.contextmanager
    def player(self, rule: Rule = _RANDOM) -> Iterator[RuleEpisode]:
        """On a new instance."""
        with users_variables_preserved(), RuleEpisode(rule, self.settings, self.env) as player:
            yield player

    def replays(self, episodes: list[Batch], index: int) -> bool:
        with self.player() as player:
            return are_same([episodes[index], player.play(index)])

    def is_deterministic(self) -> bool:
        with self.player() as player:
            return are_same([player.play(0, start=start) for start in range(_LEAST_TO_COMPARE)])

    def limited_to(self, steps: int) -> "Subject":
        limit = self.env.max_episode_steps or steps
        return Subject(self.settings, dataclasses.replace(self.env, max_episode_steps=limit))


def check(command: Command, same_as: str | None) -> bool:
    with own_hydra_state():
        composer, envs = Composer(command), EnvCatalogue()
        if composer.axes:
            raise UsageError("pgrun check takes one environment. Give each setting one value.")
        run, *_ = plan(composer, composer.grid(), Destination(composer).root, envs)
    ours = Subject(run.settings, envs(run.settings.env, run.variables))
    lines = _examine(ours)
    if same_as:
        has_typed_limit = any(one.key == "env.max_episode_steps" for one in command.overrides)
        lines = _compare(ours, _original(ours, same_as, has_typed_limit, envs))
    with with_variables(run.variables):
        say(titled("Environment", str(run.settings.env.id)))
        found = list(dict.fromkeys(_until_it_fails(lines)))
    for line in sorted(found, key=lambda line: (line.title == FAULT, line.title == WARNING)):
        say(titled(*line))
    faults = sum(line.title == FAULT for line in found)
    say(titled("Verdict", f"{counted(faults, 'fault')} to fix." if faults else "No fault found."))
    return not faults


def _original(port: Subject, env_id: str, has_typed_limit: bool, envs: EnvCatalogue) -> Subject:
    """With the port's arguments, and its limit too unless the original registers one."""
    ours, theirs = (str(one).rpartition(":")[2] for one in (port.settings.env.id, env_id))
    if ours == theirs and not theirs.isidentifier():
        raise UsageError(f"Both are registered as {theirs}, so one replaces the other. Rename one.")
    if ":" in env_id and ours.startswith(f"{theirs}-v"):
        env_id += "()"  # or Gymnasium would take that name for the port's id
    limit = port.env.max_episode_steps
    settings = replace(
        port.settings.env, id=env_id, max_episode_steps=limit if has_typed_limit else None
    )
    original = Subject(replace(port.settings, env=settings), envs(settings))
    return original.limited_to(limit) if limit else original


def _until_it_fails(lines: Iterator[Line]) -> Iterator[Line]:
    try:
        yield from lines
    except UsageError as error:
        yield Line(FAULT, str(error))
    except Exception as error:
        to_stderr(traceback.format_exc().rstrip())
        yield Line(FAULT, f"The environment raised {type(error).__name__}: {error}")


def _examine(subject: Subject) -> Iterator[Line]:
    with subject.limited_to(_ENDLESS).player() as player:
        if not subject.env.max_episode_steps and len(player.play(0).t) == _ENDLESS:
            raise UsageError(
                f"An episode had not ended after {_ENDLESS:,} steps. Set env.max_episode_steps."
            )
    episodes = subject.play(_RANDOM, least=3)
    played = {_RANDOM.name: episodes}
    limit = max(1000, 10 * max(len(episode.t) for episode in episodes))
    for rule in _constant_rules(subject.env):
        played[rule.name] = subject.limited_to(limit).play(rule, least=1)
        if not subject.env.max_episode_steps and any(
            len(one.t) == limit for one in played[rule.name]
        ):
            yield Line(
                WARNING, f"An episode of '{rule.name}' did not end. Set env.max_episode_steps."
            )
    yield Line("Play", _table_of(played))
    yield from _of_values(subject.env, episodes, [one for some in played.values() for one in some])
    yield Line("Speed", _speed(subject))
    if not subject.replays(episodes, 0):
        yield Line(
            FAULT,
            "The same seed and actions gave different results. Draw random numbers from self.np_random.",
        )
    elif all(subject.replays(episodes, index) for index in (1, 2, len(episodes) - 1)):
        yield Line(
            "Repeats", "Each episode depended only on its seed, so env.stateless=true would hold."
        )
    else:
        yield Line(
            FAULT if subject.settings.env.stateless else "Repeats",
            "A run repeats from its seed, but episodes depend on earlier ones. So env.stateless=true "
            "would not hold.",
        )
    yield from _from_gymnasium(subject.settings)


def _constant_rules(env: EnvFacts) -> Iterator[Rule]:
    """The lowest action, the highest, and the one halfway. A mask may forbid any of them."""
    bounds, unflatten = env.actions.mapping, ActionAdapter(env.action_space).unflatten
    middle = np.where(
        np.arange(len(bounds)) < len(env.actions.options),
        (bounds["low"] + bounds["high"]) // 2,
        bounds["centre"],
    )
    flats = {flat.tobytes(): flat for flat in (bounds["low"], middle, bounds["high"])}.values()
    for flat in flats:
        if abs(flat).max() < 1e30 and not env.has_mask:
            shown = ", ".join(f"{value:g}" for value in flat[:3]) + ", …" * (len(flat) > 3)
            yield Rule(f"always {shown}", lambda _, flat=flat: unflatten(flat.copy()))  # type: ignore[misc]


def _table_of(played: dict[str, list[Batch]]) -> str:
    rows = [["Actions", "Episodes", "Mean return", "Lowest", "Highest", "Mean length"]]
    for name, episodes in played.items():
        returns = np.array([episode.episode_returns[0] for episode in episodes])
        length = np.mean([len(episode.t) for episode in episodes])
        figures = returns.mean(), returns.min(), returns.max(), float(length)
        rows.append([name, f"{len(episodes):,}", *map(number, figures)])
    return table(rows, 1)


def _of_values(env: EnvFacts, at_random: list[Batch], episodes: list[Batch]) -> Iterator[Line]:
    first, *later = (len(episode.t) for episode in at_random)
    if first > 1 == max(later) and not all(episode.terminated[0] for episode in at_random[1:]):
        yield Line(FAULT, verdict.ONE_STEP.text)
    batch = join(episodes, np.array([len(episodes)]))
    seen = np.vstack([batch.observations, batch.final_observations])
    for name, values in (("An observation", seen), ("A reward", batch.rewards)):
        if (bad := values[~np.isfinite(values)]).size:
            yield Line(
                FAULT, f"{name} was {bad[0]}. Training stops at any value that is not finite."
            )
            return
    yield from (Line(WARNING, finding.text) for finding in verdict.of_episodes(batch))
    lows, highs = seen.min(0), seen.max(0)
    yield from (Line(WARNING, one.text) for one in verdict.constant_inputs(lows == highs, env))
    if not np.ptp(batch.episode_returns):
        yield Line(WARNING, verdict.equal_returns(batch.episode_returns[0]).text)
    if not env.states and isinstance(
        box := spaces.flatten_space(env.observation_space), spaces.Box
    ):
        unbounded = np.count_nonzero(~(box.bounded_below & box.bounded_above))
        yield Line(
            "Inputs",
            f"{len(lows):,}, of which {unbounded:,} are unbounded. They ranged from {lows.min():.4g} "
            f"to {highs.max():.4g}.",
        )
        if (
            outside := (lows < box.low.astype(np.float32)) | (highs > box.high.astype(np.float32))
        ).any():
            at = outside.argmax()
            yield Line(
                WARNING,
                f"Input {at} ranged from {lows[at]:.4g} to {highs[at]:.4g}, which is outside its bounds "
                "in observation_space.",
            )


def _speed(subject: Subject) -> str:
    """Of the environment's own `step`, without the choice of actions."""
    seconds = list[float]()
    with subject.player() as player:
        step = player.instance.env.step

        def timed(action: object) -> object:
            began, result = time.perf_counter(), step(action)
            seconds.append(time.perf_counter() - began)
            return result

        vars(player.instance.env)["step"] = timed
        while len(seconds) < 1000 and sum(seconds) < _MOST_SECONDS:
            player.play(len(seconds))
    each = float(np.mean(seconds))
    if subject.env.dynamics:
        return f"A step takes {each * 1e6:,.1f} µs as Python. Training runs it compiled, which is far faster."
    return f"A step takes {each * 1e6:,.1f} µs, or {each * 5e5:,.1f} s for a run of 500,000."


def _from_gymnasium(settings: Settings) -> Iterator[Line]:
    errors = []
    with (
        contextlib.closing(make_env(settings.env, settings.seed)) as env,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        try:
            check_env(env, skip_render_check=True, skip_close_check=True)
        except Exception as error:
            errors.append(Line(FAULT, str(error) or type(error).__name__))
    for title, text in (*errors, *(Line(WARNING, str(one.message)) for one in caught)):
        text = " ".join(re.sub(r"\x1b\[\d+m|WARN: ", "", text).split())
        plain = (words for pattern, words in _COMPLAINTS.items() if re.search(pattern, text))
        if words := next(plain, f"Gymnasium's checker says: {text}"):
            yield Line(title, words)


def _compare(ours: Subject, theirs: Subject) -> Iterator[Line]:
    if ours.env.action_space != theirs.env.action_space:
        raise UsageError(
            f"The actions differ: {ours.env.action_space} and {theirs.env.action_space}."
        )
    if ours.env.observation_size != theirs.env.observation_size:
        raise UsageError("The observations differ in size.")
    is_exact = ours.is_deterministic() and theirs.is_deterministic()
    count = 0
    for rule in (_RANDOM, *_constant_rules(ours.env)):
        both = [one.limited_to(10_000).play(rule, _LEAST_TO_COMPARE) for one in (ours, theirs)]
        count += min(map(len, both))
        for difference in (_first_difference if is_exact else _in_distribution)(*both):
            yield Line(
                FAULT, f"With actions '{rule.name}', {difference} in {theirs.settings.env.id}."
            )
            return
    how = (
        "step by step, as both are deterministic"
        if is_exact
        else "in distribution, as they are random"
    )
    yield Line("Same", f"It matches {theirs.settings.env.id} over {count:,} episodes, {how}.")


def _first_difference(ours: list[Batch], theirs: list[Batch]) -> Iterator[str]:
    def columns(episode: Batch) -> np.ndarray:
        """Row t is what step t gave, where step 0 is the reset."""
        ends = np.arange(len(episode.t) + 1) == len(episode.t)
        seen = np.vstack([episode.observations, episode.final_observations])
        return np.column_stack([np.r_[0, episode.rewards], ends & episode.terminated, ends, seen])

    for one, other in zip(map(columns, ours), map(columns, theirs), strict=False):
        names = ["the reward", "terminated", "the episode's end", *_inputs(one.shape[1] - 3)]
        steps = min(len(one), len(other))
        for t, at in np.argwhere(~np.isclose(one[:steps], other[:steps], rtol=1e-4, atol=1e-5)):
            yield f"at step {t} {names[at]} is {one[t, at]:.6g} here and {other[t, at]:.6g}"


def _in_distribution(ours: list[Batch], theirs: list[Batch]) -> Iterator[str]:
    """Welch's test of each mean and each spread, strict enough that hundreds of them raise no alarm."""

    def measures(episodes: list[Batch]) -> np.ndarray:
        values = np.array(
            [
                [
                    *one.episode_returns,
                    len(one.t),
                    *one.observations.mean(0, float),
                    *one.observations.std(0, float),
                ]
                for one in episodes
            ]
        )
        return np.hstack([values, abs(values - values.mean(0))])

    inputs = _inputs(ours[0].observations.shape[1])
    names = ["return", "length", *(f"{of} of {one}" for of in ("level", "range") for one in inputs)]
    names = [
        f"the {kind} {name}"
        for kind in ("mean", "spread between episodes in the")
        for name in names
    ]
    one, other = measures(ours), measures(theirs)
    error = np.sqrt(one.var(0, ddof=1) / len(one) + other.var(0, ddof=1) / len(other))
    here, there = one.mean(0), other.mean(0)
    for at in np.flatnonzero(abs(here - there) > 6 * error + 1e-4 * abs(there) + 1e-5):
        yield f"{names[at]} is {here[at]:.4g} here and {there[at]:.4g}"


def _inputs(count: int) -> list[str]:
    return [f"input {at}" for at in range(count)]
