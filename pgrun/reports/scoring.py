"""Score runs by their training: at which budget, over which episodes, and the curves up to there."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pgrun.config.schema import Budget
from pgrun.messages import UsageError, option
from pgrun.reports import statistics
from pgrun.reports.history import RETURN, Curve, History, Window
from pgrun.reports.options import Options
from pgrun.reports.ranking import (
    AREA,
    SCORE,
    TO_SOLVE,
    Ranking,
    Row,
    Scoring,
    keep_best,
    rank,
    rows_of,
    seeds_of,
)
from pgrun.text import grouped, spelled_budget

_FEWEST_POINTS, _MOST_POINTS, _CURVE_RESAMPLES = 100, 5000, 400

Smoother = Callable[[History, Curve, Window, str, np.ndarray], np.ndarray]
Table = list[Row]  # on one task, and scored at one budget


def rank_training(histories: Sequence[History], options: Options) -> list[Ranking]:
    rankings = []
    for own in grouped(histories, lambda history: history.run.settings.env.id):
        rankings += rank(
            _tables(own, options.x, options.at),
            lambda rows: _score(rows, options.window),
            options.statistic,
            [key for key, _ in options.where],
        )
    if options.at:
        _refuse_if_unreached(
            [row for ranking in rankings for row in ranking.rows], options.at, options.x
        )
    if options.best_over:
        keep_best(rankings, options.best_over)
    return rankings


def _tables(histories: Sequence[History], unit: str | None, at: int | None) -> list[Table]:
    """Of one environment's runs, the table with the most training first.

    Given a `unit`, budgets are measured in it, and a table takes in the rows that got as far.
    Given `at`, that is the budget of all that got there.
    """
    earlier = [] if unit or at else _as_finished_earlier(histories)
    tables = grouped(rows_of([*histories, *earlier]), lambda row: repr((row.task, row.budget)))
    for table in tables:
        typed = table[0].budget
        if (reached := _reached_budget(seeds_of(table), typed)) != typed:
            note = (
                f"Runs with a budget of {spelled_budget(typed)} are unfinished, and are scored at"
            )
            _set(table, reached, f"{note} {spelled_budget(reached)}.")
        if count := len(set(earlier).intersection(seeds_of(table))):
            table[0].notes.append(
                f"Runs that trained for longer, but are also scored at this budget: {count}."
            )
    tables.sort(key=lambda table: -_work(table))
    if at:
        return _cut_at(tables, {unit or main_unit(seeds_of(tables[0]), tables[0][0].budget): at})
    return _joined(tables, unit) if unit else tables


def _as_finished_earlier(histories: Sequence[History]) -> list[History]:
    """A run that was resumed with a larger budget keeps its place among those that were not."""
    earlier = [run for history in histories for run in history.run.as_finished_earlier()]
    if not earlier:
        return []
    present = {repr((h.run.settings.task(), h.run.settings.budget)) for h in histories}
    return [
        History(run)
        for run in earlier
        if repr((run.settings.task(), run.settings.budget)) in present
    ]


def _set(table: Table, budget: Budget, note: str | None = None) -> None:
    for row in table:
        row.budget, row.notes = budget, [note] if note else row.notes


def _work(table: Table) -> float:
    return sum(seed.reach("steps") for seed in seeds_of(table))


def main_unit(seeds: Sequence[History], budget: Budget) -> str:
    """The unit in which most runs used up the budget."""
    return max(budget, key=lambda unit: sum(seed.reach(unit) >= budget[unit] for seed in seeds))


def _reached_budget(seeds: Sequence[History], typed: Budget) -> Budget:
    """`typed` once most runs are there. Until then, the part of it that all but stragglers reached."""
    sound = [seed for seed in seeds if not (seed.has_failed or seed.problem)]
    shares = np.sort([1.0 if seed.covers(typed) else seed.share_of(typed) for seed in sound])
    shares = shares[shares > 0]
    if not len(shares) or np.mean(shares >= 1) > 0.5:
        return typed
    # A median weighted by work, which no number of abandoned starts can move far.
    typical = shares[shares.cumsum().searchsorted(shares.sum() / 2)]
    share = shares[shares >= typical / 2][0]
    # The small addition keeps 0.29 * 100 from becoming 28.
    return {unit: max(int(share * amount + 1e-6), 1) for unit, amount in typed.items()}


def _reached_by_all(seeds: Sequence[History], unit: str) -> float:
    """But for those that ended early for good."""
    limits = [seed.reach(unit) for seed in seeds if not (seed.has_failed or seed.stopped_at_goal)]
    return min(limits) if limits else max((seed.reach(unit) for seed in seeds), default=0)


def _joined(tables: list[Table], unit: str) -> list[Table]:
    """The largest table sets the budget, so that a stray short run cannot."""
    scored = {}
    for table in tables:
        budget = table[0].budget
        scored[table[0]] = [seed for seed in seeds_of(table) if seed.covers(budget)]
        if list(budget) != [unit]:
            amount = _reached_by_all([seed for seed in scored[table[0]] if seed.reach(unit)], unit)
            _set(table, {unit: max(int(min(amount, budget.get(unit, amount))), 1)})
    joined: list[Table] = []
    for table in sorted(tables, key=lambda t: (-len(t), -len(seeds_of(t)), t[0].budget[unit])):
        for host in joined:
            is_alike = repr(host[0].task) == repr(table[0].task) and _work(host) and _work(table)
            if is_alike and all(seed.covers(host[0].budget) for seed in scored[table[0]]):
                _set(table, host[0].budget)
                host += table
                break
        else:
            joined.append(table)
    return sorted(joined, key=lambda table: -_work(table))


def _cut_at(tables: list[Table], budget: Budget) -> list[Table]:
    """One table for each task. Those with no run that got as far keep their own budgets."""
    reached, short = list[Row](), []
    for table in tables:
        if any(seed.is_sound_at(budget) for seed in seeds_of(table)):
            for row in table:
                row.budget, row.notes = budget, []
            reached += table
        else:
            table[0].notes = [*table[0].notes, f"No run here reached {spelled_budget(budget)}."]
            short.append(table)
    return [*grouped(reached, lambda row: repr(row.task)), *short]


def _refuse_if_unreached(rows: Sequence[Row], at: int, unit: str | None) -> None:
    unit, seeds = unit or main_unit(rows[0].seeds, rows[0].budget), seeds_of(rows)
    firsts = np.concatenate([seed.positions(seed.returns, unit)[:1] for seed in seeds])
    if len(firsts) and at < firsts.min():
        problem = f"no episode ends before {firsts.min():,.0f} {unit}. Give at least that"
    elif not any(at in row.budget.values() and len(row.scores) for row in rows):
        problem = f"the longest run has {max(s.reach(unit) for s in seeds):,.0f} {unit}. Give at most that"
    else:
        return
    raise UsageError(f"{option('at')} {at}: {problem}, or another unit with {option('x')}.")


def _score(rows: list[Row], window_size: int | None) -> Scoring:
    tables = grouped(rows, lambda row: repr((row.task, row.budget)))
    units = {main_unit(seeds_of(table), table[0].budget) for table in tables}
    axis, window = units.pop() if len(units) == 1 else "steps", Window()
    if window_size:
        window = Window(window_size, "updates" if axis == "updates" else "episodes")
    metrics = list(
        dict.fromkeys(metric for seed in seeds_of(rows) for metric in seed.info_metrics())
    )
    counts = []
    for table in tables:
        _give_failures_the_worst(seeds_of(table), window)
        for row in table:
            counts += _measure(row, window, metrics)
    return Scoring(
        f"the last {covered(window, counts)}", metrics, axis, window, covered(window, counts)
    )


def covered(window: Window, counts: Sequence[int]) -> str:
    """Such as "100 episodes". `counts` holds the episodes in the score's own windows."""
    if window.size or len(set(counts)) < 2:
        count = window.size or max(counts, default=0)
        return window.unit.removesuffix("s") if count == 1 else f"{count:,} {window.unit}"
    return f"{min(counts):,} to {max(counts):,} episodes"


def _give_failures_the_worst(seeds: Sequence[History], window: Window) -> None:
    """Dropping a failed seed would flatter the rest."""
    if failed := [seed for seed in seeds if seed.has_failed]:
        started = [seed for seed in seeds if seed.reach("episodes")]
        lows = (
            s.recent_mean(s.returns, window, "episodes", s.returns.episodes).min() for s in started
        )
        worst = min(lows, default=math.nan)
        for seed in failed:
            seed.after_failure = worst


def _measure(row: Row, window: Window, metrics: Sequence[str]) -> list[int]:
    """Gives the episodes in the score's own window, for each seed that has a score of its own."""
    unit = main_unit(row.seeds, row.budget)
    # These come first, since they find out whose updates.csv is needed and cannot be read.
    ends = {seed: seed.spent_at(row.budget, unit) for seed in row.seeds}
    for seed in row.seeds:
        seed.positions(seed.returns, unit)
    row.measured = {seed: {} for seed in row.seeds if seed.covers(row.budget)}
    if not (sound := [seed for seed in row.measured if seed.is_sound_at(row.budget)]):
        return []
    for seed, own in row.measured.items():
        end = np.array([ends[seed]])
        for name, metric in ((SCORE, RETURN), *zip(metrics, metrics, strict=True)):
            own[name] = _smoothed(seed, metric, History.recent_mean, window, unit, end)[0]
        own[AREA] = seed.area(unit, ends[seed], own[SCORE])
        if row.values["env.solved_at"] is not None:
            own[TO_SOLVE] = seed.steps_to_solve(unit, ends[seed])
    return [int(seed.scored_episodes(seed.played_at(unit, ends[seed]))) for seed in sound]


def _smoothed(
    seed: History, metric: str, smoother: Smoother, window: Window, unit: str, points: np.ndarray
) -> np.ndarray:
    """A run that stopped at its goal keeps its last value."""
    curve, values = seed.curve(metric), np.full(len(points), np.nan)
    if len(curve.values):
        values = smoother(seed, curve, window, unit, points)
    if seed.has_failed and metric == RETURN:
        return np.where(points >= seed.reach(unit), seed.after_failure, values)
    return values


class Band(NamedTuple):
    """A curve across seeds."""

    points: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray


def band_of(
    ranking: Ranking,
    row: Row,
    metric: str,
    until: int | None = None,
    smoother: Smoother = History.centred_mean,
) -> Band | None:
    """Across the scored seeds, as far as all of them trained."""
    unit, window = ranking.scoring.axis, ranking.scoring.window
    firsts = [seed.positions(seed.curve(metric), unit)[:1] for seed in row.measured]
    seeds = [seed for seed in row.measured if seed.has_failed or not seed.problem]
    end = min(_reached_by_all(seeds, unit), until or math.inf)
    count = _FEWEST_POINTS
    if window.size:  # one that the user chose gets enough points to show all that it leaves
        length = (
            end if unit == window.unit else max((s.reach(window.unit) for s in seeds), default=0)
        )
        count = int(np.clip(4 * length / window.size, _FEWEST_POINTS, _MOST_POINTS))
    # Only from where every seed has a value: an evaluation says nothing of what came before it.
    start, points = (
        math.ceil(np.concatenate([[1], *firsts]).max()),
        np.linspace(0, end, count + 1).round(),
    )
    points = np.unique(points.clip(start)) if start <= end else points[:0]
    columns = [_smoothed(seed, metric, smoother, window, unit, points) for seed in seeds]
    values = np.array([column for column in columns if np.isfinite(column).all()]).T
    if not values.size:
        return None
    statistic = statistics.STATISTICS[ranking.statistic]
    return Band(
        points, statistic(values), *statistics.interval(values, statistic, _CURVE_RESAMPLES)
    )
