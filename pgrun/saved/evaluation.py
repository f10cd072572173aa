"""Evaluate runs: fresh episodes of their saved policies, and of the rules to beat."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from pgrun.config.schema import SUCCESS, Settings, parse_settings, to_dict
from pgrun.config.trees import Values, assigned
from pgrun.envs.catalogue import EnvCatalogue, EnvFacts
from pgrun.envs.instance import of_wrappers
from pgrun.envs.making import present_id
from pgrun.kernels.link import start_runtime
from pgrun.messages import UsageError, advice, called, caller, notify
from pgrun.plugins.imports import check_trust
from pgrun.saved.episodes import (
    Outcomes,
    Rule,
    interval_of_mean,
    keeps_unsaved_state,
    play_policy,
    play_rule,
)
from pgrun.saved.restore import open_policy
from pgrun.store.checkpoint import ENVIRONMENT, Checkpoint
from pgrun.store.files import StorageError, json_bytes
from pgrun.store.results import write_result
from pgrun.store.run import EPISODES, Run
from pgrun.store.tables import INFO
from pgrun.system.pool import Done, Pool, Send
from pgrun.system.processes import Cores, portable, usable_cores
from pgrun.text import safe_name, shown_path, spelled_exactly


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
            leads = self.policy.returns - theirs.returns
            interval = (
                None if self.policy.are_alike and theirs.are_alike else interval_of_mean(leads)
            )
            against[name] = {
                "lead": float(leads.mean()),
                "lead_interval": interval,
            } | theirs.as_json()
        return {
            "checkpoint": self.test.checkpoint,
            "trained_episodes": self.trained_episodes,
            "greedy": self.test.greedy,
            "episodes": len(self.policy.returns),
            "changed": self.changed,
            **self.policy.as_json(),
            "against": against,
        }


def save_result(path: Path, changed: Values, content: bytes) -> Path | None:
    """Each task has its own file, named after what was `changed`."""
    keys = (key.removeprefix("env.").removeprefix("kwargs.") for key in changed)
    if name := safe_name(zip(keys, map(spelled_exactly, changed.values()), strict=True)):
        path = path.with_name(f"{path.stem}_{name}{path.suffix}")
    try:
        return write_result(path, content)
    except StorageError as error:  # as in someone else's directory
        notify(f"{error} The result is printed but not saved.")
        return None


def candidates_among(runs: Sequence[Run], trust: bool) -> list[Candidate]:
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
    player, results, errors = Player(test), list[Evaluation](), dict[Path, BaseException]()
    tasks = [dataclasses.replace(one, is_stateless=player.look_at(one.run)) for one in candidates]
    waiting, played = list(reversed(tasks)), dict[Candidate, Evaluation | BaseException]()

    take_notice = caller.get().take_notice  # while a policy plays here, `notify` leads to `receive`

    def receive(candidate: Candidate, message: Evaluation | BaseException | Done | str) -> None:
        if isinstance(message, str):
            return take_notice(message)
        if not isinstance(message, Done):
            played[candidate] = message
            return
        if message.crash:
            played[candidate] = UsageError(f"{shown_path(candidate.run.path)}: {message.crash}")
        while waiting and waiting[-1] in played:
            try:
                if isinstance(result := played.pop(first := waiting.pop()), BaseException):
                    raise result
                results.append(result := player.with_rules(result, first))
                save_result(
                    first.run.path / "eval.json", result.changed, json_bytes(result.as_json())
                )
            except (Exception, SystemExit) as error:
                errors[first.run.path] = error

    start_runtime()
    limits = [one.run.settings.cores for one in tasks if one.run.settings.cores]
    cores = usable_cores(min([usable_cores().count, *limits]))
    # A run with cores=1 may have a simulator that opens only once.
    Pool(player.play, receive, tasks, cores).run(in_children=len(tasks) > 1 and 1 not in limits)
    return results, errors


def on_task(settings: Settings, changes: Mapping[str, Any]) -> Settings:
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


def check_task(settings: Settings, changes: Mapping[str, Any]) -> None:
    """Refuse a mistake before there is a policy to evaluate."""
    EnvCatalogue()(on_task(settings, changes).env)


class Player:
    def __init__(self, test: Test) -> None:
        self._test, self._envs, self._seen = test, EnvCatalogue(), set[str]()
        # A sweep's settings share their seeds, so each rule plays each seed's episodes once.
        self._of_rules: dict[str, dict[str, Outcomes]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._test._replace(rules=()),)  # the rest may not be picklable

    def _env_of(self, settings: Settings) -> EnvFacts:
        """Gymnasium's own unless asked, which also checks the dynamics that trained it."""
        is_compiled = "env.compiled" in self._test.changes and settings.env.compiled
        return self._envs(replace(settings.env, compiled=is_compiled))

    def look_at(self, run: Run) -> bool:
        """Whether its environment is stateless. Says so if it has state that evaluation loses."""
        with contextlib.suppress(Exception, SystemExit):  # which playing it will report
            env = self._env_of(settings := on_task(run.settings, self._test.changes))
            is_new = repr(settings.env) not in self._seen
            self._seen.add(repr(settings.env))
            if is_new and env.unsaved and keeps_unsaved_state(settings, env):
                form = advice("+env.kwargs.NAME=VALUE", '{"env.kwargs.NAME": value}')
                notify(
                    f"{' or '.join(env.unsaved)} keeps state between episodes that no checkpoint holds, so "
                    "these episodes start over: from its first data, or with empty statistics. To save "
                    f"it, add state_dict and load_state_dict. To name held-out data, use {form}."
                )
            return env.is_stateless
        return False

    def opened(self, candidate: Candidate) -> tuple[Checkpoint, EnvFacts, Values]:
        """With the settings of the test's task, and what makes that another than the trained one."""
        saved = open_policy(candidate.run.path, self._test.checkpoint, candidate.is_trusted)
        saved = dataclasses.replace(saved, settings=on_task(saved.settings, self._test.changes))
        changed = _differences(candidate.run, saved.settings, env := self._env_of(saved.settings))
        if changed and (state := of_wrappers(saved.environment_state)) is not None:
            saved = dataclasses.replace(saved, tensors=saved.tensors | {ENVIRONMENT: state})
        return saved, env, changed

    def play(self, candidate: Candidate, cores: Cores, send: Send) -> None:
        try:
            with called(take_notice=send):
                test, (saved, env, changed) = self._test, self.opened(candidate)
                outcomes = play_policy(saved, env, test.episodes, test.greedy, cores)
            send(
                Evaluation(
                    candidate.run, test._replace(rules=()), saved.episodes, changed, outcomes, {}
                )
            )
        except (Exception, SystemExit) as error:
            send(portable(error))

    def with_rules(self, evaluation: Evaluation, candidate: Candidate) -> Evaluation:
        test, policy, rules = self._test, evaluation.policy, {}
        if test.rules:
            saved, env, _ = self.opened(candidate)
            if env.dynamics:
                raise UsageError(
                    "A rule cannot play the same episodes as compiled dynamics. Remove env.compiled=true."
                )
            whose = None if saved.environment_state is None else saved.path
            if (
                key := repr((saved.settings.env, saved.settings.seed, whose))
            ) not in self._of_rules:
                self._of_rules[key] = {
                    r.name: play_rule(r, saved, env, test.episodes) for r in test.rules
                }
            rules = self._of_rules[key]
        tells_success = any(SUCCESS in one.info for one in (policy, *rules.values()))
        if tells_success or _logged_success(candidate.run):
            policy = policy.counting_success()
            rules = {name: outcomes.counting_success() for name, outcomes in rules.items()}
        return dataclasses.replace(evaluation, policy=policy, rules=rules)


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


def _logged_success(run: Run) -> bool:
    with contextlib.suppress(FileNotFoundError), open(run.path / EPISODES, "rb") as log:
        return f"{INFO}{SUCCESS}".encode() in log.readline().strip().split(b",")
    return False
