"""Group runs into configurations, and rank those that share a task. For training and `eval` alike."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pgrun.config.schema import BUDGETS, UNUSED, Budget, Settings
from pgrun.config.trees import Values
from pgrun.messages import UsageError, option, suggest
from pgrun.reports import statistics
from pgrun.reports.history import History, Window
from pgrun.reports.labels import Labels, distinct_values, in_any_order, varied_keys
from pgrun.reports.statistics import FEWEST_FOR_INTERVAL, STATISTICS, Statistic
from pgrun.store.run import Run
from pgrun.text import grouped, spelled_budget

SCORE, AREA, TO_SOLVE = "score", "area", "steps_to_solve"
_UNRECORDED = "code.unrecorded_version"
_PLENTY_OF_SEEDS = 10


@dataclasses.dataclass(eq=False)
class Row:
    """One configuration, with all its seeds."""

    values: Values
    task: Values  # those of the values across which returns cannot be compared
    seeds: list[History]
    budget: Budget  # at which it is scored
    notes: list[str] = dataclasses.field(default_factory=list)
    repeats: int = 0  # runs that were left out, since another has their seed
    # Each seed that counts: its SCORE and other measures. They are empty if every one has failed.
    measured: dict[History, dict[str, float]] = dataclasses.field(default_factory=dict)
    summary: dict[str, float] = dataclasses.field(default_factory=dict)  # over those seeds

    def __getitem__(self, measure: str) -> float:
        return self.summary.get(measure, math.nan)

    @property
    def scores(self) -> np.ndarray:
        return np.array([own[SCORE] for own in self.measured.values() if own])

    @property
    def failed(self) -> int:
        return sum(seed.has_failed for seed in self.seeds)

    @property
    def unfinished(self) -> int:
        return sum(seed.is_unfinished for seed in self.seeds)

    def sum_up(self, statistic: Statistic) -> None:
        for name in dict.fromkeys(name for own in self.measured.values() for name in own):
            values = np.array([own.get(name, math.nan) for own in self.measured.values()])
            if name == TO_SOLVE:
                self.summary["solved"] = float(np.isfinite(values).mean())
                # Over all seeds, solved or not, so that a setting cannot look fast by failing often.
                self.summary[name] = float(np.quantile(values, 0.5, method="lower"))
            elif len(known := values[np.isfinite(values)]):
                self.summary[name] = float(statistic(known))
        if len(scores := self.scores) and np.ptp(scores):  # equal ones have no spread to go by
            self.summary["low"], self.summary["high"] = statistics.interval(
                scores, statistic
            ).tolist()

    def best_seed(self) -> Run | None:
        """The highest score, from a run with a policy to open if there is one."""
        sound = [seed for seed, own in self.measured.items() if own and not seed.has_failed]
        sound.sort(key=lambda seed: -self.measured[seed][SCORE])
        return max((seed.run for seed in sound), key=lambda run: run.has_checkpoint, default=None)


def choices_of(run: Run) -> Values:
    """The swept groups that no setting names, such as `experiment`."""
    fields = Settings.__struct_fields__
    return {key: v for key, v in run.record.swept.items() if key.partition(".")[0] not in fields}


def rows_of(histories: Sequence[History]) -> list[Row]:
    """Of one environment's runs."""
    records = [history.run.record for history in histories]
    digested = {item for record in records for item in (record.task | record.learner).items()}
    digests = {key for key, _ in digested}
    # A run from before a digest was recorded still belongs with the only version there is.
    edited = sorted(own[0][0] for own in grouped(digested, lambda item: item[0]) if len(own) > 1)
    rows: dict[str, Row] = {}

    def row_for(run: Run, version: int) -> Row:
        identity = run.identity()
        values = {key: value for key, value in identity.items() if key not in digests}
        values |= {key: identity.get(key, UNUSED) for key in edited}
        values |= {_UNRECORDED: version} if version > 1 else {}
        of_task = sorted((*run.settings.task(), *run.record.task, _UNRECORDED))
        row = Row(values, {k: values[k] for k in of_task if k in values}, [], run.settings.budget)
        return rows.setdefault(repr(sorted(values.items())), row)  # arguments come in any order

    by_seed: dict[tuple[Row, int], History] = {}
    for seeds in grouped(histories, lambda history: history.run.configuration):
        usual = row_for(seeds[0].run, 1)
        for history in seeds:
            row, seed, versions = usual, history.run.settings.seed, itertools.count(2)
            # One seed with two curves means a change that nothing records, as in an installed package.
            while (other := by_seed.get((row, seed))) and not other.agrees_with(history):
                row = row_for(history.run, next(versions))
            row.repeats += bool(other)
            by_seed[row, seed] = max(history, other or history, key=_completeness)
    for (row, _), history in sorted(by_seed.items(), key=lambda item: item[0][1]):
        row.seeds.append(history)
    return list(rows.values())


def _completeness(history: History) -> tuple[float, bool]:
    return history.reach("steps"), history.summary.status == "finished"


def seeds_of(rows: Sequence[Row]) -> list[History]:
    return [seed for row in rows for seed in row.seeds]


class Scoring(NamedTuple):
    """How a table's seeds were scored."""

    episodes: str  # those that a score is the mean return of, in words
    metrics: Sequence[str] = ()  # the further measures that the table shows
    axis: str = "steps"  # of its curves
    window: Window = Window()
    covered: str = ""  # by the window, in words
    tested_on: Values | None = None  # for new episodes, the changes to the task


class Ranking:
    """One table. `rows` is in order of rank, if `is_ranked`.

    `everyone` holds all the rows of its environment, and `fixed` the keys that the user filtered by.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        everyone: Sequence[Row],
        labels: Labels,
        scoring: Scoring,
        is_ranked: bool,
        statistic: str,
        fixed: Sequence[str] = (),
    ) -> None:
        first = rows[0]
        self.env_id, self.is_ranked, self.labels = first.values["env.id"], is_ranked, labels
        self.scoring, self.statistic, self._fixed = scoring, statistic, fixed
        of_task = {key for row in everyone for key in row.task}
        differing = labels.varied
        self.varied = varied_keys([row.values for row in rows])
        if not (is_ranked or self.varied):  # a single row, described by what sets it apart
            self.varied = [key for key in differing if first.values.get(key) not in (None, UNUSED)]
        self.columns = _columns(rows, everyone, self.varied, is_ranked)
        self.shared = {
            key: values[0]
            for key in first.values
            if len(values := distinct_values(key, [row.values for row in rows])) == 1
        }
        # What all rows share, and other tables of the environment do not.
        self.context = {
            key: first.values.get(key)
            for key in differing
            if key not in self.varied and (key in of_task or key in BUDGETS)
        }
        # None where each row has a budget of its own.
        self.budget = first.budget if all(row.budget == first.budget for row in rows) else None

        for row in rows:
            row.sum_up(STATISTICS[statistic])
        self.rows = sorted(
            rows, key=lambda row: [in_any_order(row.values.get(k)) for k in self.varied]
        )
        if is_ranked:
            self.rows.sort(
                key=lambda r: (math.isnan(r[SCORE]), *np.nan_to_num([-r[SCORE], -r[AREA]]))
            )
            best = self.rows[0].scores
            for row in self.rows[1:]:
                if min(len(best), len(row.scores)) >= FEWEST_FOR_INTERVAL:
                    row.summary["best_beats"] = statistics.chance_of_beating(best, row.scores)
        self.all_rows = self.rows  # before `keep_best`
        self.notes = self._notes([key for key in differing if key in of_task], differing)

    def _notes(self, tasks: Sequence[str], differing: Sequence[str]) -> list[str]:
        notes = list(dict.fromkeys(note for row in self.rows for note in row.notes))
        if repeats := sum(row.repeats for row in self.rows):
            notes.append(
                f"Runs that repeat another's settings and seed are counted once: {repeats} left out."
            )
        if tasks and not self.is_ranked:
            notes.append(f"Runs that differ in {', '.join(tasks)} may be different tasks.")
        if set(differing) & set(BUDGETS) and self.scoring.tested_on is None and not self.is_ranked:
            notes.append("Runs with different budgets are not ranked against each other.")
        if any(row.failed for row in self.rows):
            notes.append("A failed seed counts as the worst score that any run had.")
        fewest = min((len(row.scores) for row in self.rows if len(row.scores)), default=0)
        if fewest < FEWEST_FOR_INTERVAL and self.is_ranked:
            notes.append(
                f"Too few seeds: an interval needs {FEWEST_FOR_INTERVAL}, and differences may "
                f"be luck. Use num_seeds={_PLENTY_OF_SEEDS} or more."
            )
        return notes

    def shown(self, row: Row) -> Values:
        """What tells the row from the others."""
        values = values_of(row)
        return {key: values.get(key) for key in self.columns}

    def label(self, row: Row) -> str:
        return self.labels.pairs(self.shown(row)) or "all seeds"

    def title(self, without: Collection[str] = ()) -> str:
        shared = {k: v for k, v in (self.shared | self.context).items() if k not in without}
        telling = [*(key for key in self.context if key not in BUDGETS), *self._fixed]
        changes = self.scoring.tested_on or {}
        return self.labels.task({"env.id": self.env_id} | shared | changes, [*telling, *changes])

    @property
    def scored_at(self) -> str:
        return spelled_budget(self.budget) if self.budget else "each row's own budget"

    @property
    def heading(self) -> str:
        how = "ranked by" if self.is_ranked else "listed separately, without a ranking, by"
        where = f" at {self.scored_at}" if self.scoring.tested_on is None else ""
        return f"{self.title()}, {how} the mean return of {self.scoring.episodes}{where}"

    def best_run(self) -> Path | None:
        """The best seed of the top row."""
        best = self.rows[0].best_seed() if self.is_ranked else None
        return best.path if best else None

    def verdict(self) -> str | None:
        ranked = [row for row in self.rows if len(row.scores)]
        if len(ranked) < 2 or not self.is_ranked:
            return None
        best, second = ranked[:2]
        is_partial = any(len(row.measured) < len(row.seeds) for row in self.all_rows)
        among = " among the scored runs" if is_partial else ""
        if min(len(best.scores), len(second.scores)) < FEWEST_FOR_INTERVAL:
            return f"Highest{among}: {self.label(best)}. There are too few seeds to say that it is better."
        chance = statistics.chance_of_leading(
            best.scores, second.scores, STATISTICS[self.statistic]
        )
        reading = "a clear lead" if chance >= statistics.CLEAR_LEAD else "which is not a clear lead"
        return (
            f"Best{among}: {self.label(best)}. "
            f"It is ahead of the runner-up in {chance:.0%} of bootstrap resamples, {reading}."
        )


def values_of(row: Row) -> Values:
    return row.values | choices_of(row.seeds[0].run)


def _columns(
    rows: Sequence[Row], everyone: Sequence[Row], varied: list[str], is_ranked: bool
) -> list[str]:
    """Where one command swept a group, its name stands for all the settings that follow from it."""
    commands = {seed.run.record.command for seed in seeds_of(rows)}
    groups = varied_keys(
        [choices_of(row.seeds[0].run) for row in (rows if len(rows) > 1 else everyone)]
    )
    if len(commands) > 1 or not groups or not choices_of(rows[0].seeds[0].run):
        return varied
    values = [values_of(row) for row in everyone if row.seeds[0].run.record.command in commands]

    def follows(key: str) -> bool:
        is_setting = key.partition(".")[0] in Settings.__struct_fields__
        kinds = [
            len({repr([own.get(k) for k in keys]) for own in values})
            for keys in (groups, [*groups, key])
        ]
        return is_setting and kinds[0] == kinds[1] and (is_ranked or key not in BUDGETS)

    return groups + [key for key in varied if not follows(key)]


def rank(
    tables: Sequence[list[Row]],
    score: Callable[[list[Row]], Scoring],
    statistic: str = "iqm",
    fixed: Sequence[str] = (),
) -> list[Ranking]:
    """Of one environment: a ranking for each table, then one list of the rows that have no rival.

    The first table is the main one. `score` measures the seeds of a ranking's rows.
    """
    everyone = [row for table in tables for row in table]
    labels = Labels(list(map(values_of, everyone)), varied_keys([row.values for row in everyone]))
    has_most_runs = 2 * len(seeds_of(tables[0])) > len(seeds_of(everyone))
    ranked = [table for table in tables if len(table) > 1 or (table is tables[0] and has_most_runs)]
    apart = [row for table in tables if table not in ranked for row in table]
    return [
        Ranking(rows, everyone, labels, score(rows), rows is not apart, statistic, fixed)
        for rows in (*ranked, apart)
        if rows
    ]


def keep_best(rankings: Sequence[Ranking], key: str) -> None:
    """Of the rows that differ only in `key`."""
    rankings = [ranking for ranking in rankings if ranking.is_ranked]
    if key not in (varied := {key for ranking in rankings for key in ranking.columns}):
        hint = suggest(key, varied) if varied else "No setting varies, so remove this option."
        raise UsageError(
            f"{option('best_over')} {key}: it does not vary within one task and budget. {hint}"
        )
    for ranking in (ranking for ranking in rankings if key in ranking.columns):
        others = [other for other in ranking.columns if other != key]
        rivals = grouped(ranking.rows, lambda row: repr([values_of(row).get(k) for k in others]))  # noqa: B023
        ranking.rows = [rows[0] for rows in rivals]
        ranking.notes.append(
            f"Each row is at its best {key}. The same seeds chose and scored it, so scores are optimistic."
        )
