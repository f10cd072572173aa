"""Which runs are the same experiment, and which experiments can be ranked against each other."""

import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pgrun.config.schema import BUDGETS, Settings, defining_values
from pgrun.reports.budgets import converted, main_unit, reached_budget, spelled_budget
from pgrun.reports.history import Budget, History
from pgrun.store.directory import sweep_above

Values = dict[str, Any]

# Returns cannot be compared across a difference in a key that starts with one of these.
TASK_KEYS = ("env.max_episode_steps", "env.kwargs", "env.wrappers", "env.action_mask", "code.")


def experiment_values(settings: Settings) -> Values:
    """All that makes a run the experiment it is. Runs that agree in these differ only by seed."""
    values = defining_values(settings)
    for key in ("baseline", "net", "loss", "weights"):
        values[key] = values.pop(f"{key}._target_") or values.get(f"{key}.name")
        values.pop(f"{key}.name", None)
    del values["seed"]
    return values


def varied_keys(experiments: Sequence[Values]) -> list[str]:
    def kinds(*keys: str) -> int:
        return len({repr([values.get(key) for key in keys]) for values in experiments})

    def is_implied(key: str) -> bool:
        return key in ("net.hidden", "net.activation") and kinds("net", key) == kinds("net")

    keys = dict.fromkeys(key for values in experiments for key in values)
    return [key for key in keys if kinds(key) > 1 and not is_implied(key)]


def in_any_order(value: Any) -> tuple[bool, Any]:
    """A sort key for a setting whose values may be of mixed types: numbers first, by size."""
    is_number = type(value) in (int, float) and not math.isnan(value)
    return (False, value) if is_number else (True, repr(value))


def _identity(items: Iterable[tuple[str, Any]]) -> str:
    return repr(sorted(items))  # sorted, since arguments can be typed in any order


@dataclasses.dataclass
class Experiment:
    values: Values
    seeds: dict[int, History] = dataclasses.field(default_factory=dict)
    repeats: int = 0

    def add(self, history: History) -> None:
        """Of two runs with one seed, the longer counts."""
        seed = history.run.settings.seed
        self.repeats += seed in self.seeds
        self.seeds[seed] = max(history, self.seeds.get(seed, history), key=_completeness)

    def contradicts(self, history: History) -> bool:
        if not (other := self.seeds.get(history.run.settings.seed)):
            return False
        ours, theirs = history.returns.values, other.returns.values
        shared = min(len(ours), len(theirs))
        # A spreadsheet may have rounded one of them.
        return not np.allclose(ours[:shared], theirs[:shared], rtol=1e-4, atol=0)

    def identity_but_for_budget(self) -> str:
        return _identity(item for item in self.values.items() if item[0] not in BUDGETS)


def _completeness(history: History) -> tuple[float, bool]:
    return history.reach("steps"), history.summary.status == "finished"


@dataclasses.dataclass
class Cohort:
    """Experiments on one task, scored at one budget."""

    task: str
    typed: Budget
    experiments: list[Experiment]
    budget: Budget = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def histories(self) -> list[History]:
        return [history for one in self.experiments for history in one.seeds.values()]

    @property
    def work(self) -> float:
        return sum(history.reach("steps") for history in self.histories)


def split_into_cohorts(
    histories: Sequence[History], unit: str | None, at: int | None
) -> list[Cohort]:
    """One environment's runs, the cohort with the most training first.

    Given a `unit`, budgets are measured in it, and a cohort takes in those that got as far.
    Given `at`, that is the budget of all that got there.
    """
    experiments: dict[str, Experiment] = {}
    versions = {item for history in histories for item in history.summary.sources.items()}
    edited = [
        module for module, count in Counter(name for name, _ in versions).items() if count > 1
    ]
    for history in histories:
        values = experiment_values(history.run.settings)
        values |= {
            f"code.{module}": history.summary.sources.get(module) for module in sorted(edited)
        }
        # One seed with two curves means a change that no setting shows, as in a data file.
        for version in itertools.count(2):
            experiment = experiments.setdefault(_identity(values.items()), Experiment(values))
            if not experiment.contradicts(history):
                break
            values = values | {"code.unrecorded_version": version}
        experiment.add(history)

    members = defaultdict(list)
    for experiment in experiments.values():
        task = _identity(i for i in experiment.values.items() if i[0].startswith(TASK_KEYS))
        typed = next(iter(experiment.seeds.values())).budget
        members[task, tuple(typed.items())].append(experiment)
    cohorts = [Cohort(task, dict(typed), own) for (task, typed), own in members.items()]

    for cohort in cohorts:
        cohort.budget = reached_budget(cohort.histories, cohort.typed)
        if cohort.budget != cohort.typed:
            cohort.notes.append(
                f"Runs with a budget of {spelled_budget(cohort.typed)} are unfinished, "
                f"and are scored at {spelled_budget(cohort.budget)}."
            )
    cohorts.sort(key=lambda cohort: -cohort.work)
    if at:
        return _cut_at(cohorts, {unit or main_unit(cohorts[0].histories, cohorts[0].budget): at})
    if unit:
        return _joined(cohorts, unit)
    for cohort in cohorts:
        _take_back_extended(cohort, cohorts)
    return cohorts


def _joined(cohorts: list[Cohort], unit: str) -> list[Cohort]:
    """The largest cohort sets the budget, so that a stray short run cannot."""
    scored = {id(c): [h for h in c.histories if h.covers(c.budget)] for c in cohorts}
    for cohort in cohorts:
        cohort.budget = converted(cohort.histories, cohort.budget, unit)
    joined: list[Cohort] = []
    for cohort in sorted(
        cohorts, key=lambda c: (-len(c.experiments), -len(c.histories), c.budget[unit])
    ):
        for host in joined:
            is_alike = host.task == cohort.task and host.work and cohort.work
            if is_alike and all(history.covers(host.budget) for history in scored[id(cohort)]):
                host.experiments += cohort.experiments
                break
        else:
            joined.append(cohort)
    return sorted(joined, key=lambda cohort: -cohort.work)


def _cut_at(cohorts: list[Cohort], budget: Budget) -> list[Cohort]:
    """One cohort for each task. Those with no run that got as far keep their own budgets."""
    by_task: dict[str, Cohort] = {}
    short = []
    for cohort in cohorts:
        if any(history.is_sound_at(budget) for history in cohort.histories):
            host = by_task.setdefault(cohort.task, Cohort(cohort.task, cohort.typed, [], budget))
            host.experiments += cohort.experiments
        else:
            cohort.notes.append(f"No run here reached {spelled_budget(budget)}.")
            short.append(cohort)
    return [*by_task.values(), *short]


def _take_back_extended(cohort: Cohort, cohorts: Sequence[Cohort]) -> None:
    """A few runs of a sweep that were resumed with a larger budget keep their place in its ranking."""
    count = len(cohort.histories)
    longer = [
        other
        for other in cohorts
        if other.task == cohort.task
        and other.typed.keys() == cohort.typed.keys()
        and all(other.typed[unit] >= amount for unit, amount in cohort.typed.items())
        and len(other.histories) < count
    ]
    if not longer:
        return
    sweeps = {sweep_above(history.run.path) for history in cohort.histories}
    own = {one.identity_but_for_budget(): one for one in cohort.experiments}
    for experiment in (one for other in longer for one in other.experiments):
        for seed, history in experiment.seeds.items():
            if sweeps.intersection(history.run.path.parents):
                shortened = Experiment(experiment.values | cohort.typed)
                place = own.setdefault(experiment.identity_but_for_budget(), shortened)
                place.seeds.setdefault(seed, history)
    cohort.experiments = list(own.values())
    if taken := len(cohort.histories) - count:
        cohort.notes.append(
            f"Runs that trained for longer, but are also scored at this budget: {taken}."
        )
