"""Rank the experiments that share a task and a budget, and list the others apart."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from pgrun.config.schema import BUDGETS
from pgrun.errors import UsageError, suggest
from pgrun.reports import statistics
from pgrun.reports.budgets import main_unit, spelled_budget
from pgrun.reports.cohorts import (
    TASK_KEYS,
    Cohort,
    Experiment,
    in_any_order,
    split_into_cohorts,
    varied_keys,
)
from pgrun.reports.history import History, Window
from pgrun.reports.labels import Labels
from pgrun.reports.options import Options
from pgrun.reports.seed_group import Scoring, SeedGroup
from pgrun.reports.statistics import FEWEST_FOR_INTERVAL, STATISTICS
from pgrun.store.tables import INFO
from pgrun.text import shown_path

_PLENTY_OF_SEEDS = 10


class Comparison:
    """One table. `groups` is in order of rank, if `is_ranked`.

    `differing` names the settings that vary anywhere among this environment's runs.
    """

    def __init__(
        self,
        cohorts: Sequence[Cohort],
        differing: Sequence[str],
        labels: Labels,
        options: Options,
        is_ranked: bool,
    ) -> None:
        experiments = [experiment for cohort in cohorts for experiment in cohort.experiments]
        first = experiments[0].values
        self.env_id, self.is_ranked = first["env.id"], is_ranked
        self.labels, self.statistic = labels, options.statistic
        self._chosen = [key for key, _ in options.where]
        self.varied = varied_keys([experiment.values for experiment in experiments])
        if not (is_ranked or self.varied):  # a single row, described by what sets it apart
            self.varied = [key for key in differing if first.get(key) is not None]
        # The critic's settings tell rows apart only if the rows that have a critic differ in them.
        self.all_varied = self.varied
        self.varied = [key for key in self.varied if not _follows_baseline(key, experiments)]
        self.shared = {
            key: value
            for key, value in first.items()
            if all(repr(one.values.get(key)) == repr(value) for one in experiments)
        }
        # What all rows share, and other tables of the environment do not.
        self.context = {
            key: first.get(key)
            for key in differing
            if key not in self.varied and (key.startswith(TASK_KEYS) or key in BUDGETS)
        }
        self.notes = list(dict.fromkeys(note for cohort in cohorts for note in cohort.notes))
        if repeats := sum(experiment.repeats for experiment in experiments):
            self.notes.append(
                f"Runs that repeat another's settings and seed are counted once: {repeats} left out."
            )
        units = {main_unit(cohort.histories, cohort.budget) for cohort in cohorts}
        self.axis = units.pop() if len(units) == 1 else "steps"
        self.window = Window()
        if options.window:
            self.window = Window(
                options.window, "updates" if self.axis == "updates" else "episodes"
            )
        self.groups = [group for cohort in cohorts for group in self._scored(cohort)]
        self.groups.sort(key=lambda group: list(map(in_any_order, group.values.values())))
        self.all_groups = self.groups
        self.info_metrics = list(
            dict.fromkeys(
                m for cohort in cohorts for h in cohort.histories for m in h.info_metrics()
            )
        )
        # None where each row has a budget of its own.
        self.budget = (
            cohorts[0].budget if all(c.budget == cohorts[0].budget for c in cohorts) else None
        )
        self.has_episodes = any(cohort.work for cohort in cohorts)
        if is_ranked:
            self.groups.sort(
                key=lambda g: (math.isnan(g.score), *np.nan_to_num([-g.score, -g.area]))
            )
            self._compare_with_best()
        self._add_notes(differing)

    def _scored(self, cohort: Cohort) -> list[SeedGroup]:
        lows = (
            h.recent_mean(h.returns, self.window, "episodes", h.returns.episodes).min()
            for h in cohort.histories
            if h.reach("episodes")
        )
        has_failures = any(history.has_failed for history in cohort.histories)
        worst = min(lows, default=math.nan) if has_failures else math.nan
        scoring = Scoring(cohort.budget, self.window, STATISTICS[self.statistic], worst)
        return [SeedGroup(one, self.varied, scoring) for one in cohort.experiments]

    def logs(self, metric: str) -> bool:
        """False only for one of the user's own metrics that no run here has."""
        return metric in self.info_metrics or not metric.startswith(INFO)

    def label(self, group: SeedGroup) -> str:
        return self.labels.pairs(group.values) or "all seeds"

    def _compare_with_best(self) -> None:
        best = self.groups[0]
        for other in self.groups[1:]:
            if min(len(best.scores), len(other.scores)) >= FEWEST_FOR_INTERVAL:
                other.best_beats = statistics.chance_of_beating(best.scores, other.scores)

    def keep_best(self, key: str) -> None:
        best: dict[str, SeedGroup] = {}
        for group in self.groups:
            best.setdefault(repr([v for k, v in group.values.items() if k != key]), group)
        self.groups = list(best.values())
        self.notes.append(
            f"Each row is at its best {key}. The same seeds chose and scored it, so scores are optimistic."
        )

    def _add_notes(self, differing: Sequence[str]) -> None:
        if not self.is_ranked:
            if tasks := [key for key in differing if key.startswith(TASK_KEYS)]:
                self.notes.append(f"Runs that differ in {', '.join(tasks)} may be different tasks.")
            if set(differing) & set(BUDGETS):
                self.notes.append("Runs with different budgets are not ranked against each other.")
        if any(group.failed for group in self.groups):
            self.notes.append(
                "From its failure on, a failed seed counts as the worst return that any run had."
            )
        fewest = min((len(group.scores) for group in self.groups if len(group.scores)), default=0)
        if fewest < FEWEST_FOR_INTERVAL:
            if self.is_ranked:
                self.notes.append(
                    f"Too few seeds: an interval needs {FEWEST_FOR_INTERVAL}, and differences may "
                    f"be luck. Use num_seeds={_PLENTY_OF_SEEDS} or more."
                )
        elif fewest < _PLENTY_OF_SEEDS:
            self.notes.append(
                f"With fewer than {_PLENTY_OF_SEEDS} seeds, intervals tend to be too narrow."
            )

    @property
    def title(self) -> str:
        return self.title_without(())

    def title_without(self, keys: Collection[str]) -> str:
        shared = {k: v for k, v in (self.shared | self.context).items() if k not in keys}
        telling = [key for key in self.context if key not in BUDGETS] + self._chosen
        return self.labels.task({"env.id": self.env_id} | shared, telling)

    @property
    def measure(self) -> str:
        """What a seed's score is."""
        if self.window.unit == "updates":
            return f"the mean return of the last {self.window}"
        size = self.window.size
        return f"the mean of the last {size:,} returns" if size > 1 else "the last return"

    @property
    def scored_at(self) -> str:
        return spelled_budget(self.budget) if self.budget else "each row's own budget"

    @property
    def heading(self) -> str:
        how = "ranked by" if self.is_ranked else "listed separately, without a ranking, by"
        return f"{self.title}, {how} {self.measure} at {self.scored_at}"

    def left_out(self) -> list[str]:
        """A line for each run that is not scored, or not plotted. Those with a bad log come first."""
        bad, short = [], []
        for group in self.all_groups:
            scored = set(group.scored)
            for history in group.histories:
                if history.problem:
                    bad.append(
                        f"Not {'plotted' if history in scored else 'scored'}: {history.problem}"
                    )
                elif history not in scored:
                    reach = history.reach(group.unit)
                    state = f"is at {reach:,.0f} {group.unit}" if reach else "has logged no episode"
                    short.append(f"Not scored: {shown_path(history.run.path)} {state}.")
        return bad + short

    def best_run(self) -> Path | None:
        """The best seed of the top row."""
        best = self.groups[0].best_seed() if self.is_ranked else None
        return best.run.path if best else None

    def verdict(self) -> str | None:
        ranked = [group for group in self.groups if len(group.scores)]
        if len(ranked) < 2 or not self.is_ranked:
            return None
        best, second = ranked[:2]
        is_partial = any(len(group.scored) < len(group.histories) for group in self.all_groups)
        among = " among the scored runs" * is_partial
        if min(len(best.scores), len(second.scores)) < FEWEST_FOR_INTERVAL:
            return f"Highest{among}: {self.label(best)}. There are too few seeds to say that it is better."
        draws = [
            statistics.bootstrap(group.scores, STATISTICS[self.statistic], seed=n)
            for n, group in enumerate(ranked[:2])
        ]
        chance = statistics.chance_of_beating(*draws)
        reading = "a clear lead" if chance >= 0.975 else "which is not a clear lead"
        return (
            f"Best{among}: {self.label(best)}. "
            f"It is ahead of the runner-up in {chance:.0%} of bootstrap resamples, {reading}."
        )


def _follows_baseline(key: str, experiments: Sequence[Experiment]) -> bool:
    if not key.startswith("critic."):
        return False
    pairs = {(one.values["baseline"], repr(one.values[key])) for one in experiments}
    return len(pairs) == len(dict(pairs)) > 1


def compare(histories: Sequence[History], options: Options) -> list[Comparison]:
    """For each environment: its rankings, then one list of the experiments that have no rival."""
    by_env = defaultdict(list)
    for history in histories:
        by_env[history.run.settings.env.id].append(history)

    comparisons = []
    for runs in by_env.values():
        cohorts = split_into_cohorts(runs, options.x, options.at)
        experiments = [one.values for cohort in cohorts for one in cohort.experiments]
        differing, labels = varied_keys(experiments), Labels(experiments)
        apart = []
        for cohort in cohorts:
            is_most_runs = cohort is cohorts[0] and 2 * len(cohort.histories) > len(runs)
            if len(cohort.experiments) > 1 or len(cohorts) == 1 or is_most_runs:
                comparisons.append(Comparison([cohort], differing, labels, options, is_ranked=True))
            else:
                apart.append(cohort)
        if apart:
            comparisons.append(Comparison(apart, differing, labels, options, is_ranked=False))
    if options.at:
        _refuse_if_unreached(comparisons, options.at, options.x)
    if options.best_over:
        _keep_best([each for each in comparisons if each.is_ranked], options.best_over)
    return comparisons


def _refuse_if_unreached(comparisons: Sequence[Comparison], at: int, unit: str | None) -> None:
    groups = [group for comparison in comparisons for group in comparison.groups]
    unit = unit or groups[0].unit
    if not any(at in group.budget.values() and len(group.scores) for group in groups):
        furthest = max(history.reach(unit) for group in groups for history in group.histories)
        raise UsageError(
            f"--at {at}: the longest run has {furthest:,.0f} {unit}. "
            "Give at most that, or another unit with --x."
        )


def _keep_best(rankings: Sequence[Comparison], key: str) -> None:
    varied = {key for ranking in rankings for key in ranking.varied}
    if key not in varied:
        hint = suggest(key, varied) if varied else "No setting varies, so remove this option."
        raise UsageError(f"--best-over {key}: it does not vary within one task and budget. {hint}")
    for ranking in rankings:
        if key in ranking.varied:
            ranking.keep_best(key)
