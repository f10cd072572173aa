"""The settings that `pgrun tune` tries: each recipe as it is, and then variations on it."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pgrun.config.command import Axis, Override
from pgrun.config.compose import Composer
from pgrun.config.schema import BATCH_SIZES, BUDGETS, OPERATIONAL, TASK_KEYS, Budget, Settings
from pgrun.envs.catalogue import EnvCatalogue
from pgrun.messages import UsageError
from pgrun.runner.plan import plan
from pgrun.store.run import Run

RECIPES = ("general", "natural", "clipped")
GAMMAS = (0.9, 0.97, 0.99, 0.997, 0.9999)
LAMBDAS = (0.95, 0.99)  # GAE hides a gain that comes much over 1 / (1 − λ) steps later
ENTROPY_BONUSES = (0.0, 0.0, 0.01, 0.04)
# These are multiples of a recipe's own.
STEP_SIZES, BATCHES, SPREADS = (0.3, 1, 3), (0.5, 1, 2.5), (0.5, 1, 2, 4)

Candidate = tuple[Override, ...]  # what it adds to the typed settings


class Candidates:
    """A typed value is in every one. A typed list takes the place of pgrun's values for its key."""

    def __init__(self, composer: Composer, envs: EnvCatalogue, root: Path) -> None:
        _refuse_other_sweeps(composer)
        self._composer, self._envs, self._root = composer, envs, root
        self._typed = {override.key for override in composer.overrides}
        self._fixed = [one for one in composer.overrides if not isinstance(one, Axis)]
        self._listed = {axis.key: axis.choices for axis in composer.axes}
        recipes: list[Candidate] = [(Override.of("experiment", name),) for name in RECIPES]
        if "experiment" in self._typed:
            recipes = [(one,) for one in self._listed.pop("experiment", ())] or [()]
        elif composer.config.hydra.runtime.choices.experiment != "tuned/gym":
            recipes.insert(0, ())  # the environment has one of its own
        first, self._refusals = tuple(one[0] for one in self._listed.values()), list[UsageError]()
        planned = [(recipe, runs) for recipe in recipes if (runs := self._plan(recipe + first, {}))]
        if not planned:
            raise self._refusals[0]
        self._recipes = [(recipe, runs[0]) for recipe, runs in planned]
        self._as_they_are = [recipe + first for recipe, _ in planned]
        self.plain = planned[0][1]  # what the command would train without `tune`
        self.budget = self.plain[0].settings.budget
        if "updates" in self.budget:
            raise UsageError("pgrun tune varies the batch, so give a budget in steps or episodes.")

    def job(self, candidate: Candidate, budget: Budget, seed: int, seeds: int) -> list[Override]:
        own = {**budget, "seed": seed, "num_seeds": seeds}
        return [*self._fixed, *candidate, *itertools.starmap(Override.of, own.items())]

    def first(self, count: int) -> list[Candidate]:
        """They all differ. The first is the one to beat, which `plain` has."""
        variations = zip(*itertools.starmap(self._varied, self._recipes), strict=True)
        tried = [*self._as_they_are, *itertools.chain(*itertools.islice(variations, count))]
        distinct: dict[str, Candidate] = {}
        for candidate in tried:
            if len(distinct) < count and (runs := self._plan(candidate, self.budget)):
                distinct.setdefault(repr(runs[0].settings.identity()), candidate)
        return list(distinct.values())

    def _plan(self, candidate: Candidate, budget: Budget) -> list[Run]:
        """Nothing if it is refused, as `natural` is with a typed `lr`."""
        job = [*self._fixed, *candidate, *itertools.starmap(Override.of, budget.items())]
        try:
            return plan(self._composer, [job], self._root / "candidates", self._envs, names=["any"])
        except UsageError as error:
            self._refusals.append(error)
            return []

    def _varied(self, recipe: Candidate, run: Run) -> Iterator[Candidate]:
        """Each key goes through its values in shuffled rounds, so that all get as many tries."""
        is_continuous = bool(self._envs(run.settings.env, run.variables).actions.continuous)
        taken = self._typed | ({*BATCH_SIZES} if self._typed & {*BATCH_SIZES} else set())
        choices = self._listed | {
            key: [Override.of(key, value) for value in values]
            for key, values in _values_for(run.settings, is_continuous).items()
            if key not in taken and key not in run.settings.unused
        }
        rng = random.Random(repr(recipe))

        def in_rounds(values: Sequence[Override]) -> Iterator[Override]:
            while True:
                yield from rng.sample(values, len(values))

        columns = [in_rounds(values) for values in choices.values()]
        while True:
            yield recipe + tuple(map(next, columns))


def _values_for(recipe: Settings, is_continuous: bool) -> Mapping[str, Sequence[float]]:
    def times(own: float, factors: Sequence[float]) -> list[float]:
        return [float(f"{own * factor:.2g}") for factor in factors]

    unit, group = BATCH_SIZES[bool(recipe.steps_per_update)], recipe.group_size or 1
    batches = [group * max(round(n / group), 1) for n in times(getattr(recipe, unit), BATCHES)]
    if recipe.steps_per_update and recipe.steps:  # even the first round needs a few updates
        batches = [min(size, max(recipe.steps // 32, 1)) for size in batches]
    values: dict[str, Sequence[float]] = {"gamma": GAMMAS, unit: batches}
    if recipe.has_critic and recipe.critic.gae_lambda < 1:
        values["critic.gae_lambda"] = LAMBDAS
    if recipe.update == "natural":
        values["natural.max_kl"] = times(recipe.natural.max_kl, STEP_SIZES)
    else:
        values["lr"] = times(recipe.lr, STEP_SIZES)
    if not is_continuous:
        values["entropy_bonus"] = ENTROPY_BONUSES
    elif not recipe.init.origin:  # or it would undo what that policy has learned
        values["init.std"] = times(recipe.init.std, SPREADS)
    return values


def _refuse_other_sweeps(composer: Composer) -> None:
    if composer.is_study:
        raise UsageError("pgrun tune does its own search. Remove +tune or hydra/sweeper.")
    for axis in composer.axes:
        if axis.key.startswith(TASK_KEYS) or axis.key in ("env", "seed", *BUDGETS, *OPERATIONAL):
            raise UsageError(
                f"pgrun tune takes one task, budget and seed. Give {axis.key} one value."
            )
        if not axis.choices:
            raise UsageError(f"pgrun tune cannot take {axis.text}. List its values.")
