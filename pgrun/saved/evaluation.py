"""`pgrun eval` and `pgrun.evaluate`: fresh episodes of saved policies, and of the rules to beat."""

import contextlib
import dataclasses
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from pgrun.config.schema import SUCCESS, Settings, parse_settings, to_dict
from pgrun.config.trees import Values, assigned
from pgrun.envs.catalogue import EnvCatalogue, EnvFacts
from pgrun.envs.making import present_id
from pgrun.kernels.link import start_runtime
from pgrun.messages import UsageError, notify
from pgrun.plugins.imports import check_trust
from pgrun.saved.episodes import Outcomes, Rule, Spread, play_policy, play_rule, rules_of
from pgrun.saved.restore import only_run, open_policy
from pgrun.saved.video import record
from pgrun.store.checkpoint import Checkpoint
from pgrun.store.directory import existing, find_runs
from pgrun.store.files import StorageError, json_bytes
from pgrun.store.results import write_result
from pgrun.store.run import EPISODES, Run
from pgrun.store.tables import INFO
from pgrun.system.pool import Done, Pool, Send
from pgrun.system.processes import Cores, usable_cores
from pgrun.text import counted, safe_name, shown_path, spelled, spelled_exactly, typed_path


class Test(NamedTuple):
    """How the policies are evaluated."""

    changes: Mapping[str, Any]  # to the environment's settings, by dotted key
    rules: Sequence[Rule] = ()
    episodes: int = 100
    greedy: bool = False
    checkpoint: str = "last"


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    """A run to evaluate, as a task for the `Pool`."""

    run: Run
    is_trusted: bool
    is_stateless: bool = False
    device: str = "cpu"

    @property
    def uses_torch(self) -> bool:
        return self.run.settings.uses_torch


@dataclasses.dataclass(frozen=True)
class Evaluation:
    run: Run
    test: Test
    trained_episodes: int
    changed: Values  # all that makes the task another than the trained one
    policy: Outcomes
    rules: dict[str, Outcomes]

    def as_json(self) -> dict[str, Any]:
        against = {}
        for name, theirs in self.rules.items():
            lead = Spread.of(self.policy.returns - theirs.returns)
            against[name] = {"lead": lead.mean, "lead_interval": lead.interval} | theirs.as_json()
        return {
            "checkpoint": self.test.checkpoint,
            "trained_episodes": self.trained_episodes,
            "greedy": self.test.greedy,
            "episodes": len(self.policy.returns),
            "changed": self.changed,
            **self.policy.as_json(),
            "against": against,
        }

    def save(self) -> None:
        """Each task has its own file."""
        keys = (key.removeprefix("env.").removeprefix("kwargs.") for key in self.changed)
        name = safe_name(zip(keys, map(spelled_exactly, self.changed.values()), strict=True))
        try:
            write_result(
                self.run.path / (f"eval_{name}.json" if name else "eval.json"),
                json_bytes(self.as_json()),
            )
        except StorageError as error:  # as in someone else's directory
            notify(f"{error} The result is printed but not saved.")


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
    from pgrun.saved.evaluation_tables import describe

    # A mistake in a rule or a task is refused once, and before any play.
    root, rules = existing(directory), rules_of(against)
    candidates = candidates_in(root, trust)
    tests = [Test(changes, rules, episodes, greedy, checkpoint or "last") for changes in tasks]
    for test in tests:
        _on_task(candidates[0].run.settings, test.changes)
    if video:
        if len(tests) > 1:
            raise UsageError("--video records one task. Give each setting one value.")
        record(_opened(only_run(root), trust, tests[0]), greedy, typed_path(video))

    failed: set[Path] = set()
    for test in tests:
        results, errors = evaluate(candidates, test)
        for error in errors.values():
            if len(candidates) == 1 and not isinstance(error, SystemExit):
                raise error
            notify(
                str(error)
                if isinstance(error, UsageError)
                else "".join(traceback.format_exception(error))
            )
        changed = {key: value for one in results for key, value in one.changed.items()} | dict(
            test.changes
        )
        played = f"{counted(episodes, 'episode')} with {'greedy' if greedy else 'sampled'} actions"
        heading = [
            played,
            f"from checkpoint {test.checkpoint}",
            *(f"{k}={spelled(v)}" for k, v in changed.items()),
        ]
        print(("" if test is tests[0] else "\n") + ", ".join(heading))
        print(describe(root, results, list(errors)))
        failed |= errors.keys()
    if failed:
        raise UsageError(f"{len(failed)} of {len(candidates)} runs could not be evaluated.")


def candidates_in(root: Path, trust: bool) -> list[Candidate]:
    runs = find_runs(root)
    # With no checkpoint at all, opening the first run gives the refusal.
    ready = [run for run in runs if run.has_checkpoint] or runs[:1]
    for run in runs:
        if ready[0].has_checkpoint and not run.has_checkpoint:
            notify(f"Skipped {shown_path(run.path)}, which has no checkpoint.")
    for run in ready:
        check_trust(run.settings, run.path, trust)
    return [Candidate(run, trust) for run in ready]


def evaluate(
    candidates: Sequence[Candidate], test: Test
) -> tuple[list[Evaluation], dict[Path, BaseException]]:
    """Each result is saved as it comes. A run that cannot be evaluated stops no other.

    The policies play on all cores. A rule may keep state, so rules play here, and in order.
    """
    player, rule_player = _PolicyPlayer(test._replace(rules=())), _RulePlayer(test)
    results, errors = list[Evaluation](), dict[Path, BaseException]()
    tasks = [dataclasses.replace(one, is_stateless=player.is_stateless(one)) for one in candidates]
    waiting, played = list(reversed(tasks)), dict[Candidate, Evaluation | None]()
    # A run with cores=1 may have a simulator that opens only once.
    cores = usable_cores(
        min([usable_cores().count, *filter(None, (one.run.settings.cores for one in tasks))])
    )
    in_children = len(tasks) > 1 and cores.count > 1 and bool(cores.start_method)

    def receive(candidate: Candidate, done: Done) -> None:
        played[candidate] = done.result
        while waiting and waiting[-1] in played:
            first = waiting.pop()
            try:  # what a child has failed at is played again here, which gives the error itself
                results.append(
                    rule_player.added_to(
                        played.pop(first) or player.play(first, cores), first, player
                    )
                )
                results[-1].save()
            except (Exception, SystemExit) as error:
                errors[first.run.path] = error

    start_runtime()
    Pool(player.try_to_play if in_children else lambda *_: None, receive, tasks, cores).run(
        in_children
    )
    return results, errors


def _on_task(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    tree = to_dict(settings)
    if changes.get("env.id", settings.env.id) != settings.env.id:
        tree["env"] |= {"kwargs": {}, "max_episode_steps": None, "solved_at": None}  # the old one's
    for key, value in changes.items():
        if not key.startswith("env."):
            raise UsageError(
                f"eval changes only the environment's settings, as in +env.kwargs.size=8, and not {key}."
            )
        try:
            tree = assigned(tree, key, value, "+")
        except LookupError:
            raise UsageError(
                f"{key} cannot be set, since what is above it holds no named settings."
            ) from None
    return parse_settings(tree)


def _opened(path: Path, trust: bool, test: Test) -> Checkpoint:
    """With the settings of the test's task."""
    saved = open_policy(path, test.checkpoint, trust)
    return dataclasses.replace(saved, settings=_on_task(saved.settings, test.changes))


class _PolicyPlayer:
    def __init__(self, test: Test) -> None:
        self._test, self._envs = test, EnvCatalogue()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._test,)  # an environment's spaces may not be picklable

    def env_of(self, settings: Settings) -> EnvFacts:
        """Gymnasium's own unless asked, which also checks the dynamics that trained it."""
        is_compiled = "env.compiled" in self._test.changes and settings.env.compiled
        return self._envs(replace(settings.env, compiled=is_compiled))

    def is_stateless(self, candidate: Candidate) -> bool:
        with contextlib.suppress(Exception, SystemExit):  # which playing it will report
            return self.env_of(_on_task(candidate.run.settings, self._test.changes)).is_stateless
        return False

    def try_to_play(self, candidate: Candidate, cores: Cores, _: Send) -> Evaluation | None:
        with contextlib.suppress(Exception, SystemExit):
            return self.play(candidate, cores)
        return None

    def play(self, candidate: Candidate, cores: Cores) -> Evaluation:
        run, test = candidate.run, self._test
        saved = _opened(run.path, candidate.is_trusted, test)
        changed = _differences(run, saved.settings, env := self.env_of(saved.settings))
        outcomes = play_policy(saved, env, test.episodes, test.greedy, cores)
        return Evaluation(run, test, saved.episodes, changed, outcomes, {})


def _differences(run: Run, played: Settings, env: EnvFacts) -> Values:
    """From the trained task: in settings, or else in the code and data that they name."""
    then, now = run.settings.task(), played.task() | {"env.id": present_id(played.env.id)}
    changed = {
        k: now.get(k) for k in sorted(then | now) if repr(then.get(k, ...)) != repr(now.get(k, ...))
    }
    for key, digest in env.digests.items():
        is_named = "env.id" in changed or any(key.endswith(other) for other in changed)
        if not (is_named or run.record.task.get(key, digest).endswith(digest)):
            changed[key] = digest
    return changed | ({"env.compiled": True} if env.dynamics else {})  # whose episodes are others


class _RulePlayer:
    """A sweep's settings share their seeds, so each rule plays each seed's episodes once."""

    def __init__(self, test: Test) -> None:
        self._test = test
        self._played: dict[str, dict[str, Outcomes]] = {}

    def added_to(
        self, evaluation: Evaluation, candidate: Candidate, player: _PolicyPlayer
    ) -> Evaluation:
        test, policy, rules = self._test, evaluation.policy, {}
        if test.rules:
            saved = _opened(candidate.run.path, candidate.is_trusted, test)
            if (env := player.env_of(saved.settings)).dynamics:
                raise UsageError(
                    "A rule cannot play the same episodes as compiled dynamics. Remove env.compiled=true."
                )
            key = repr(
                (
                    saved.settings.env,
                    saved.settings.seed,
                    saved.environment_state is None or saved.path,
                )
            )
            if key not in self._played:
                self._played[key] = {
                    rule.name: play_rule(rule, saved, env, test.episodes) for rule in test.rules
                }
            rules = self._played[key]
        if any(SUCCESS in one.info for one in (policy, *rules.values())) or _logged_success(
            candidate.run
        ):
            policy = policy.counting_success()
            rules = {name: outcomes.counting_success() for name, outcomes in rules.items()}
        return dataclasses.replace(evaluation, policy=policy, rules=rules)


def _logged_success(run: Run) -> bool:
    with contextlib.suppress(FileNotFoundError), open(run.path / EPISODES, "rb") as log:
        return f"{INFO}{SUCCESS}".encode() in log.readline().strip().split(b",")
    return False
