"""`pgrun eval`: each task's evaluations as tables, by run, against each rule, and ranked."""

import math
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pgrun.config.schema import SUCCESS
from pgrun.config.trees import Values
from pgrun.messages import UsageError, notify
from pgrun.reports.history import History
from pgrun.reports.ranking import SCORE, Ranking, Row, Scoring, rank, rows_of, seeds_of
from pgrun.reports.tables import results_csv, terminal_text
from pgrun.saved import evaluation
from pgrun.saved.episodes import Outcomes, interval_of_mean, rules_of
from pgrun.saved.evaluation import Evaluation, Test, on_task, save_result
from pgrun.saved.restore import only_run
from pgrun.saved.video import record
from pgrun.store.directory import existing, find_runs
from pgrun.store.run import Run
from pgrun.store.tables import INFO
from pgrun.text import (
    counted,
    csv_bytes,
    fitted_table,
    grouped,
    number,
    shown_path,
    span,
    spelled,
    typed_path,
    wrapped,
)

_MOST_PRINTED_RUNS = 20
Results = Mapping[Path, Evaluation]


def evaluate_command(
    directory: str,
    tasks: Sequence[Mapping[str, Any]],
    against: Sequence[str],
    episodes: int,
    greedy: bool,
    video: str | None,
    checkpoint: str | None,
    trust: bool,
) -> None:
    # A mistake in a rule or a task is refused once, and before any play.
    root, rules = existing(directory), rules_of(against)
    candidates = evaluation.candidates_among(runs := find_runs(root), trust)
    tests = [Test(changes, rules, episodes, greedy, checkpoint or "last") for changes in tasks]
    for test in tests:
        on_task(runs[0].settings, test.changes)
    if video:
        if len(tests) > 1:
            raise UsageError("--video records one task. Give each setting one value.")
        only_run(root)  # which refuses a sweep
        record(evaluation.Player(tests[0]).opened(candidates[0])[0], greedy, typed_path(video))

    failed: set[Path] = set()
    for test in tests:
        results, errors = evaluation.evaluate(candidates, test)
        for error in errors.values():
            if len(candidates) == 1 and not isinstance(error, SystemExit):
                raise error
            is_plain = isinstance(error, UsageError)
            notify(str(error) if is_plain else "".join(traceback.format_exception(error)))
        text = _describe(root, runs, {one.run.path: one for one in results}, test)
        print(text if test is tests[0] else f"\n{text}")
        failed |= errors.keys()
    if failed:
        raise UsageError(f"{len(failed)} of {len(candidates)} runs could not be evaluated.")


def _describe(root: Path, runs: Sequence[Run], results: Results, test: Test) -> str:
    changed = {key: value for one in results.values() for key, value in one.changed.items()}
    actions = "greedy" if test.greedy else "sampled"
    lines = [
        f"{counted(test.episodes, 'episode')} with {actions} actions, from checkpoint {test.checkpoint}"
        + "".join(f", {key}={spelled(value)}" for key, value in {**changed, **test.changes}.items())
    ]
    by_run = [_record(root, one) for one in results.values()]
    if 0 < len(by_run) <= _MOST_PRINTED_RUNS:
        lines.append(_table(by_run))
    if alike := sum(one.policy.are_alike for one in results.values()):
        whose = f" of {counted(alike, 'run')}" if len(runs) > 1 else ""
        lines.append(wrapped(
            f"Every episode{whose} had the same return, so there is no interval. If neither the "
            "task nor the actions are random, that is one episode, played over and over."
        ))  # fmt: skip
    rankings = rank_evaluations(runs, results, test) if results else []
    if test.rules and results:
        lines.append(
            "\nCompared on the same episodes. The lead is the policy's return minus the rule's."
        )
        lines.append(_table(_against(rankings, results, test)))
    if len(runs) > 1 and results:
        names = _names(by_run)
        rows: list[list[Any]] = [
            names,
            *([record.get(name) for name in names] for record in by_run),
        ]
        if path := save_result(root / "eval_runs.csv", changed, csv_bytes(rows)):
            lines.append(f"Each run's row is in {shown_path(path)}")
        path = save_result(root / "eval_results.csv", changed, results_csv(rankings))
        lines += [terminal_text(ranking, path.name if path else "") for ranking in rankings]
    return "\n".join(lines).rstrip("\n")


def rank_evaluations(runs: Sequence[Run], results: Results, test: Test) -> list[Ranking]:
    """Policies that played the same task are ranked together, whatever they trained on."""
    keys = dict.fromkeys(key for one in results.values() for key in one.policy.info)

    def task_of(row: Row) -> Values:
        return on_task(row.seeds[0].run.settings, test.changes).task()

    def score(rows: list[Row]) -> Scoring:
        played = {
            seed: results[seed.run.path].policy
            for seed in seeds_of(rows)
            if seed.run.path in results
        }
        worst = min((outcomes.returns.mean() for outcomes in played.values()), default=math.nan)
        for row in rows:
            for seed in row.seeds:
                if seed.has_failed:
                    row.measured[seed] = {SCORE: worst} if played else {}
                elif outcomes := played.get(seed):
                    # A seed that never told of success had none.
                    info = dict.fromkeys(keys.keys() & {SUCCESS}, 0.0) | outcomes.info_means
                    row.measured[seed] = {
                        SCORE: outcomes.returns.mean(),
                        "length": outcomes.lengths.mean(),
                    }
                    row.measured[seed] |= {INFO + key: mean for key, mean in info.items()}
                else:
                    seed.problem = f"{shown_path(seed.run.path)} was not evaluated."
        metrics = ["length", *(INFO + key for key in keys)]
        return Scoring(counted(test.episodes, "new episode"), metrics, tested_on=dict(test.changes))

    rankings = []
    for own in grouped(map(History, runs), lambda history: history.run.settings.env.id):
        tables = grouped(rows_of(own), lambda row: repr(task_of(row)))
        rankings += rank(sorted(tables, key=len, reverse=True), score)
    return rankings


def _record(root: Path, result: Evaluation) -> dict[str, Any]:
    path, facts = result.run.path, result.policy.as_json()
    low, high = facts["interval"] or (None, None)
    return {
        "run": shown_path(path) if path == root else str(path.relative_to(root)),
        "status": "failed" if result.run.read_summary().status == "failed" else None,
        "trained_episodes": result.trained_episodes,
        "mean_return": facts["mean_return"],
        "std": facts["std_return"],
        "low": low,
        "high": high,
    } | _further_means([result.policy])


def _further_means(outcomes: Sequence[Outcomes]) -> dict[str, float]:
    means = [
        {"length": one.lengths.mean()} | {INFO + k: v for k, v in one.info_means.items()}
        for one in outcomes
    ]
    return {name: np.mean([own[name] for own in means if name in own]) for name in _names(means)}


def _against(rankings: Sequence[Ranking], results: Results, test: Test) -> list[dict[str, Any]]:
    """The lead's interval is over one run's episodes, or over several seeds."""
    rows, records = [(ranking, row) for ranking in rankings for row in ranking.rows], []
    for ranking, row in rows:
        scores = {
            s.run.path: own[SCORE] for s, own in row.measured.items() if s.run.path in results
        }
        for name in (rule.name for rule in test.rules if scores):
            theirs = [results[path].rules[name] for path in scores]
            leads = np.subtract([*scores.values()], [one.returns.mean() for one in theirs])
            if len(scores) == 1:
                policy = results[next(iter(scores))].policy
                if not (policy.are_alike and theirs[0].are_alike):
                    leads = policy.returns - theirs[0].returns
            low, high = interval_of_mean(leads) or (None, None)
            records.append(
                {"setting": ranking.label(row) if len(rows) > 1 else None, "against": name}
                | {"its_return": np.mean([one.returns for one in theirs])}
                | _further_means(theirs)
                | {"lead": leads.mean(), "low": low, "high": high}
            )
    return records


def _names(records: Sequence[Mapping[str, Any]]) -> list[str]:
    """Of the columns in which some row has a value."""
    names = dict.fromkeys(name for record in records for name in record)
    return [name for name in names if any(record.get(name) is not None for record in records)]


def _table(records: Sequence[Mapping[str, Any]]) -> str:
    def cell(record: Mapping[str, Any], name: str) -> str:
        if name == "low" and record[name] is not None:
            return span(record["low"], record["high"])
        return value if isinstance(value := record.get(name), str) else number(value)

    names = [name for name in _names(records) if name != "high"]
    headings = [
        n if INFO in n else "95% interval" if n == "low" else n.replace("_", " ") for n in names
    ]
    text_columns = sum(name in ("run", "status", "setting", "against") for name in names)
    return fitted_table(
        [headings, *([cell(r, name) for name in names] for r in records)], text_columns
    )
