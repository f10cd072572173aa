"""`pgrun tune`: race candidate settings in rounds, then train the winner on seeds that had no say."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pgrun.config.command import Command, changes_listed
from pgrun.messages import UsageError, announce
from pgrun.reports.history import History
from pgrun.reports.options import Options
from pgrun.reports.ranking import AREA, SCORE, Ranking, Row
from pgrun.reports.scoring import rank_training
from pgrun.reports.statistics import CLEAR_LEAD, FEWEST_FOR_INTERVAL, STATISTICS, chance_of_leading
from pgrun.reports.tables import terminal_text
from pgrun.runner.candidates import Candidate, Candidates
from pgrun.runner.results import RunResult
from pgrun.runner.study import RECIPE, saved_command
from pgrun.runner.train import Training
from pgrun.saved.eval_command import rank_evaluations
from pgrun.saved.evaluation import Test, candidates_among, check_task, evaluate
from pgrun.store.files import write_json
from pgrun.store.results import write_result
from pgrun.store.run import RACE, STUDY, Run, config_file
from pgrun.text import counted, for_shell, grouped, number, shown_path, span, spelled_budget, titled


class Round(NamedTuple):
    length: float  # of each run, as a share of the budget
    effort: float  # its share of all the racing
    fewest_seeds: int

    def runs(self, racing: int) -> int:
        return int(racing * self.effort / self.length + 1e-9)


ROUNDS = Round(1 / 8, 0.3, 1), Round(3 / 8, 0.3, 1), Round(1, 0.4, 2)
_LEAST_RACING, _MOST_SEEDS, _FEWEST_TESTS = 10, 8, 5
_SEEDS_APART = 1_000_000  # more than one command can train


def tune(
    command: Command, on: Sequence[str], limit: int, may_continue: bool = False
) -> list[RunResult]:
    """`limit` is the most to train in all, as a multiple of one run's budget."""
    verb = ("tune", f"--limit={limit}", *(f"--on={change}" for change in on))
    with Training(dataclasses.replace(command, is_sweep=True, verb=verb), may_continue) as training:
        race = _Race(training, on, limit)
        field = race.candidates.first(ROUNDS[0].runs(race.racing))
        reference, budget = field[0], race.candidates.budget
        total = spelled_budget({unit: limit * amount for unit, amount in budget.items()})
        size = f"{counted(len(field), 'candidate')} for a budget of {spelled_budget(budget)}"
        announce(titled("Tuning", f"{size}. That trains at most {limit} times as much: {total}."))
        if not training.destination.is_continuing:
            write_json(training.root / STUDY, saved_command(training.composer))
        places = [stage.runs(race.racing) // stage.fewest_seeds for stage in ROUNDS[1:]]
        for index, (stage, kept) in enumerate(zip(ROUNDS, [*places, 1], strict=True), 1):
            if len(field) > kept:
                field = race.round(index, stage, field)[:kept]
        return race.confirm(field[0], reference)


class _Race:
    def __init__(self, training: Training, on: Sequence[str], limit: int) -> None:
        self._training = training
        self.candidates = Candidates(training.composer, training.envs, training.root)
        plain = self.candidates.plain
        self._seed, self._seeds = plain[0].settings.seed, max(len(plain), FEWEST_FOR_INTERVAL)
        self.racing = limit - 2 * self._seeds
        if self.racing < _LEAST_RACING:
            raise UsageError(
                f"Testing the winner takes {2 * self._seeds} runs, and the race at least "
                f"{_LEAST_RACING}. Give --limit {2 * self._seeds + _LEAST_RACING} or more."
            )
        if len(tasks := changes_listed(on)) > 1:
            raise UsageError("--on takes one task. Give each setting one value.")
        self._changes = tasks[0]
        check_task(plain[0].settings, self._changes)

    def round(self, index: int, stage: Round, field: Sequence[Candidate]) -> list[Candidate]:
        """The field in the order in which it goes on: by score, by promise and by rule, in turn."""
        budget = {u: math.ceil(n * stage.length) for u, n in self.candidates.budget.items()}
        seeds = min(stage.runs(self.racing) // len(field), _MOST_SEEDS)
        size = f"{counted(len(field), 'candidate')}, each with {counted(seeds, 'seed')}"
        announce(titled(f"Round {index}", f"{size} of {spelled_budget(budget)}"))
        first = self._seed + index * _SEEDS_APART
        jobs = [self.candidates.job(candidate, budget, first, seeds) for candidate in field]
        names = [f"trial_{number:03}" for number in range(len(jobs))]
        runs = self._training.train(jobs, folder=f"{RACE}/round_{index}", names=names)

        trained, judged = self._ranked(runs)
        # The end of a rising curve lies above its mean. A slow starter is promising by that much more.
        rises = {_job(row): row[SCORE] - row[AREA] for row in trained.rows}
        by_score = [row for row in judged.rows if len(row.scores)]
        if not by_score:
            raise UsageError(f"Every candidate failed. The first: {runs[0].read_summary().error}")
        by_promise = sorted(by_score, key=lambda row: -row[SCORE] - rises[_job(row)])
        by_rule = [rows[0] for rows in grouped(by_score, lambda row: row.values["update"])]
        turns = itertools.chain(*itertools.zip_longest(by_score, by_promise, by_rule[1:]))
        leader = f"{number(by_score[0][SCORE])}, with {self._spelled(field[_job(by_score[0])])}"
        announce(titled("Highest", leader))
        return [field[_job(row)] for row in dict.fromkeys(filter(None, turns))]

    def _ranked(self, runs: Sequence[Run]) -> tuple[Ranking, Ranking]:
        """By training, and by what decides: the same, or new episodes of the changed task."""
        trained = rank_training([History(run) for run in runs], Options())[0]
        if not (self._changes and any(run.has_checkpoint for run in runs)):
            return trained, trained
        episodes = min(run.read_summary().scored_episodes or 100 for run in runs)
        test = Test(self._changes, episodes=max(episodes, _FEWEST_TESTS))
        results, errors = evaluate(candidates_among(runs, trust=True), test)
        if not results:
            raise next(iter(errors.values()))
        return trained, rank_evaluations(runs, {one.run.path: one for one in results}, test)[0]

    def confirm(self, winner: Candidate, reference: Candidate) -> list[RunResult]:
        rivals = {"best": winner} | ({} if winner is reference else {"untuned": reference})
        announce(titled("Confirming", f"on {self._seeds} seeds that played no part in the race"))
        on_new_seeds = self.candidates.budget, self._seed, self._seeds
        jobs = [self.candidates.job(candidate, *on_new_seeds) for candidate in rivals.values()]
        runs = self._training.train(jobs, names=[*rivals])
        results, judged = self._training.conclude(runs), self._ranked(runs)[1]
        if self._changes:
            announce(terminal_text(judged))
        rows = sorted(judged.rows, key=_job)
        for title, row, candidate in zip(("Tuned", "Untuned"), rows, rivals.values(), strict=False):
            interval = f" ({span(row['low'], row['high'])})" if math.isfinite(row["low"]) else ""
            announce(
                titled(title, f"{number(row[SCORE])}{interval}, with {self._spelled(candidate)}")
            )
        chance = _chance_of_gain(*rows) if len(rows) > 1 else None
        announce(titled("Gain", _reading(chance)))

        chosen = runs[self._seeds if chance is not None and chance <= 1 - CLEAR_LEAD else 0]
        root, recipe = self._training.root, replace(chosen.settings, num_seeds=self._seeds)
        name = write_result(root / RECIPE, config_file(recipe)).stem
        again = for_shell("pgrun", "--config-dir", shown_path(root), "--config-name", name)
        announce(f"To rerun     {again}")
        return results

    def _spelled(self, candidate: Candidate) -> str:
        return " ".join(override.text for override in candidate) or "the command's own recipe"


def _job(row: Row) -> int:
    return row.seeds[0].run.record.job


def _chance_of_gain(tuned: Row, untuned: Row) -> float:
    if min(len(tuned.scores), len(untuned.scores)) < FEWEST_FOR_INTERVAL:
        return math.nan
    return chance_of_leading(tuned.scores, untuned.scores, STATISTICS["iqm"])


def _reading(chance: float | None) -> str:
    if chance is None:
        return "None: no candidate beat the recipe as it is."
    if math.isnan(chance):
        return "Not known, since too few seeds have a score."
    if chance <= 1 - CLEAR_LEAD:
        return f"None: on new seeds the untuned recipe is clearly better, so {RECIPE} holds that."
    reading = "Clear" if chance >= CLEAR_LEAD else "Not clear"
    return f"{reading}: the tuned settings are ahead in {chance:.0%} of bootstrap resamples."
