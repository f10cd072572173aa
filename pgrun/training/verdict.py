"""What a run's own data says about how its training went: each warning, with a next step."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from pgrun.config.schema import SUCCESS, Settings
from pgrun.envs.catalogue import EnvFacts
from pgrun.envs.observations import leaves_of
from pgrun.policy.normaliser import CONSTANT_FOR, COUNT
from pgrun.rollout.batch import Batch
from pgrun.store.checkpoint import KeptPolicy
from pgrun.store.run import Finding, Summary
from pgrun.text import counted, number
from pgrun.training.learner import Learner

_FEW_UPDATES = 50
# A batch says nothing of a policy's habits in fewer steps.
_FEW_STEPS = 100


def of_episodes(batch: Batch) -> Iterator[Finding]:
    """Signs of a bug in the environment, under any policy."""
    seen, later = batch.observations, batch.t[1:] > 0
    if later.sum() >= _FEW_STEPS and (seen[0] != seen[-1]).any():
        changes = (not np.array_equal(seen[row], seen[row + 1]) for row in later.nonzero()[0])
        if not any(changes):
            yield Finding(
                "stale_observation",
                "The observation never changes within an episode. Check that step returns a new one.",
            )


ONE_STEP = Finding(
    "one_step_episodes",
    "After a longer first episode, each one is cut off at its first step. "
    "Check that reset sets the step counter back to 0.",
)


def constant_inputs(is_constant: np.ndarray, env: EnvFacts) -> Iterator[Finding]:
    """A lone constant stands for no observation, and an image may well have a border."""
    start, is_constant = 0, is_constant.copy()
    for _, leaf in leaves_of(env.observation_space):
        flags = is_constant[start : (start := start + spaces.flatdim(leaf))]
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):  # not every value need occur
            flags[:] = flags.all()
    if is_constant.any() and len(is_constant) > 1 and not env.image:
        places = [*map(str, is_constant.nonzero()[0])]
        listed = ", ".join(places[:8]) + ", …" * (len(places) > 8)
        yield Finding(
            "constant_inputs",
            f"{len(places)} of the {len(is_constant)} inputs never varied (counting from 0: {listed}). "
            "If they should, check how the observation is filled in.",
        )


def equal_returns(value: float) -> Finding:
    return Finding(
        "equal_returns",
        f"Every episode returns {number(value)}, so no reward tells one action from another. Check that "
        "the goal can be reached. If random actions never reach it, reward progress or start nearer.",
    )


class Verdict(NamedTuple):
    """Of the run in `row`. `latest` is the population's last batch, if it has played one."""

    learner: Learner
    row: int
    settings: Settings
    summary: Summary
    kept: Mapping[str, KeptPolicy]
    latest: Batch | None

    def early(self) -> list[Finding]:
        """What more training is unlikely to change."""
        findings = [*self._of_environment(self._own_batch())]
        return findings + [equal_returns(self._score)] * self._are_returns_equal

    def final(self) -> list[Finding]:
        batch, settings = self._own_batch(), self.settings
        findings = [*self._of_environment(batch)]
        if self.summary.has_reached(settings.env.solved_at) or self.summary.has_reached(
            settings.stop_at
        ):
            return findings
        if self._are_returns_equal:
            return [*findings, equal_returns(self._score)]
        if batch and len(batch.t) >= _FEW_STEPS:
            findings += [*_one_action(batch, self.learner), *self._quitting(batch)]
        return [*findings, *self._of_progress()]

    def _own_batch(self) -> Batch | None:
        if not self.latest or len(counts := self.latest.counts) == 1:
            return self.latest
        episodes = counts[: self.row].sum() + np.arange(counts[self.row])
        return self.latest.select(episodes, counts[self.row, None])

    @property
    def _may_have_bugs(self) -> bool:
        is_ours = str(self.settings.env.id).startswith("pgrun")
        return not (is_ours or self.learner.env.is_gymnasium_only)

    @property
    def _score(self) -> float:
        return self.summary.final_return or 0.0

    @property
    def _are_returns_equal(self) -> bool:
        levels = [self.summary.first_return, *(policy.score for policy in self.kept.values())]
        is_level = all(math.isclose(one, self._score) for one in levels if one is not None)
        return is_level and not self._noise(1) and self.summary.episodes >= 10

    def _noise(self, episodes: int) -> float:
        """The standard error of the score less a mean of this many episodes, had nothing changed."""
        counts = max(episodes, 1), self.summary.scored_episodes or 1
        return self.learner.counters.spread(self.row) * math.sqrt(1 / counts[0] + 1 / counts[1])

    def _of_environment(self, batch: Batch | None) -> Iterator[Finding]:
        env, own = self.learner.env, self.learner.counters.table[self.row]
        if not self._may_have_bugs or not batch:
            return
        if own["steps"] >= 10 * _FEW_STEPS:
            moments = self.learner.policy.normaliser.moments[self.row]
            yield from constant_inputs(moments[CONSTANT_FOR] >= moments[COUNT], env)
        yield from of_episodes(batch)
        is_cut_short = batch.lengths.max() == 1 and not batch.terminated.all()
        if is_cut_short and own["first_steps"] > own["first_episodes"]:
            yield ONE_STEP

    def _quitting(self, batch: Batch) -> Iterator[Finding]:
        """Costs for each step fall if an agent nears its goal, but not if it has found a way out."""
        env, own = self.learner.env, self.learner.counters.table[self.row]
        if not self._may_have_bugs or not own["first_steps"] or batch.rewards.max() > 0:
            return
        successes = batch.info[:, env.info_keys.index(SUCCESS)] if SUCCESS in env.info_keys else 0
        first_length, length = own["first_steps"] / own["first_episodes"], batch.lengths.mean()
        is_no_cheaper = batch.rewards.mean() < 0.9 * own["first_total"] / own["first_steps"]
        if length < first_length / 2 and is_no_cheaper and np.mean(successes == 1) < 0.5:
            yield Finding(
                "shortening",
                f"Every reward is a cost, and episodes shrank from {first_length:.0f} steps to "
                f"{length:.0f}, so any way to end them pays. Check that they end at the goal, and "
                "charge for any other end. is_success in the info tells pgrun which is which.",
            )

    def _of_progress(self) -> Iterator[Finding]:
        summary, score, first = self.summary, self._score, self.summary.first_return
        is_split = self.settings.part_steps and not self.learner.policy.network.has_memory
        parts = summary.steps // self.settings.part_steps if is_split else 0
        if max(summary.updates, parts) < _FEW_UPDATES and self.settings.update != "per_step":
            yield Finding(
                "few_updates",
                f"The policy had only {counted(summary.updates, 'update')}, and most tasks need "
                "hundreds. Give it a larger budget, or a smaller batch.",
            )
            return
        if first is None:
            return
        # A peak is the luckiest of many scores, so it has to stand out further.
        best = self.kept.get("best", KeptPolicy(0, score, 1, {}))
        peak, gain = best.score or 0.0, score - first
        if peak - score > max((peak - first) / 3, 4 * self._noise(best.scored_episodes)):
            yield Finding(
                "collapse",
                f"The return reached {number(peak)} and then fell. Use --checkpoint best, or train "
                "again with a smaller lr.",
            )
        elif gain <= 2 * self._noise(self.learner.counters.table[self.row]["first_episodes"]):
            advice = (
                "It may have been as good as this recipe can make it. If not, try a larger budget."
                if self.settings.init.origin
                else "Check that the observation holds what a good choice needs, run pgrun check, or "
                "try pgrun tune."
            )
            yield Finding(
                "no_gain",
                f"The return is not clearly above the first policy's {number(first)}. {advice}",
            )
        elif (earlier := self._at_three_quarters()) and score - (earlier.score or 0.0) > max(
            gain / 5, 3 * self._noise(earlier.scored_episodes)
        ):
            yield Finding(
                "still_improving",
                "The return was still rising at the end. Train again with a larger budget.",
            )

    def _at_three_quarters(self) -> KeptPolicy | None:
        scored = [
            one for name, one in self.kept.items() if name != "best" and one.score is not None
        ]
        return (
            sorted(scored, key=lambda one: one.episodes)[len(scored) * 3 // 4] if scored else None
        )


def _one_action(batch: Batch, learner: Learner) -> Iterator[Finding]:
    actions = learner.policy.actions
    choices, draws = np.split(batch.actions, [len(actions.options)], axis=1)
    bounds = actions.mapping[len(actions.options) :]
    values = bounds["centre"] + bounds["scale"] * draws
    at_bound = np.maximum((values <= bounds["low"]).mean(0), (values >= bounds["high"]).mean(0))
    if (stuck := (at_bound > 0.99) & (bounds["low"] < bounds["high"])).any():
        yield Finding(
            "action_at_bound",
            f"Action {stuck.argmax()} (counting from 0) is stuck at one of its bounds. If that is not "
            "the best value, try a smaller lr, or other bounds.",
        )
    elif not actions.continuous and (choices == choices[0]).all():
        yield Finding(
            "one_action",
            "The policy always takes the same action. If that is not the best policy, try "
            "entropy_bonus=0.01 or a smaller lr.",
        )
