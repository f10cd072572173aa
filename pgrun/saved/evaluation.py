"""One run's evaluation: its policy and each rule, on the same episodes."""

import contextlib
import dataclasses
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from pgrun.config.schema import SUCCESS
from pgrun.errors import UsageError
from pgrun.runner.plan import EnvCatalogue
from pgrun.saved.episodes import Outcomes, Spread, play_policy
from pgrun.saved.restore import Saved, open_saved
from pgrun.saved.rules import Rule, play_rule
from pgrun.saved.tasks import Changes, differences, on_changed_task, result_name
from pgrun.store.files import StorageError, json_bytes
from pgrun.store.results import write_result
from pgrun.store.run import EPISODES, Run
from pgrun.store.tables import INFO
from pgrun.system.processes import Cores


class Options(NamedTuple):
    episodes: int
    greedy: bool
    checkpoint: str


@dataclasses.dataclass(frozen=True)
class Evaluation:
    directory: Path
    checkpoint: str
    greedy: bool
    trained_episodes: int
    changed: dict[str, Any]
    policy: Outcomes
    rules: dict[str, Outcomes]

    def as_json(self) -> dict[str, Any]:
        against = {}
        for name, theirs in self.rules.items():
            lead = Spread.of(self.policy.returns - theirs.returns)
            against[name] = {"lead": lead.mean, "lead_interval": lead.interval} | theirs.as_json()
        return {
            "checkpoint": self.checkpoint,
            "trained_episodes": self.trained_episodes,
            "greedy": self.greedy,
            "episodes": len(self.policy.returns),
            "changed": self.changed,
            **self.policy.as_json(),
            "against": against,
        }

    def save(self) -> None:
        try:
            write_result(self.directory / result_name(self.changed), json_bytes(self.as_json()))
        except StorageError as error:  # as in someone else's directory
            print(f"{error} The result is printed but not saved.", file=sys.stderr)


@dataclasses.dataclass
class Evaluator:
    """On one task. A sweep's settings share their seeds, so each rule plays each seed's episodes once."""

    options: Options
    rules: Sequence[Rule]
    changes: Changes
    trusted: Collection[Path]  # the runs whose code may be imported
    cores: Cores

    def __post_init__(self) -> None:
        self._envs = EnvCatalogue()
        self._played: dict[str, dict[str, Outcomes]] = {}

    def __call__(self, run: Run, policy: Outcomes | None = None) -> Evaluation:
        """`policy` is given if it has played already."""
        trained = open_saved(run.path, self.options.checkpoint, run.path in self.trusted)
        saved, options = on_changed_task(trained, self.changes), self.options
        settings = saved.run.settings
        # Gymnasium's own environment unless asked, which also checks the dynamics that trained it.
        is_compiled = "env.compiled" in self.changes and settings.env.compiled
        env = self._envs(replace(settings, env=replace(settings.env, compiled=is_compiled)))
        if env.dynamics and self.rules:
            raise UsageError(
                "A rule cannot play the same episodes as compiled dynamics. Remove env.compiled=true."
            )
        policy = policy or play_policy(saved, env, options.episodes, options.greedy, self.cores)
        key = repr((settings.env, settings.seed, saved.environment and saved.run.path))
        if key not in self._played:
            self._played[key] = {
                rule.name: play_rule(rule, saved, env, options.episodes) for rule in self.rules
            }
        rules = self._played[key]
        if any(SUCCESS in one.info for one in (policy, *rules.values())) or _logged_success(saved):
            policy = policy.counting_success()
            rules = {name: outcomes.counting_success() for name, outcomes in rules.items()}
        changed = differences(trained.run.settings, settings)
        changed |= {"env.compiled": True} if env.dynamics else {}  # whose episodes are others
        return Evaluation(
            saved.run.path,
            options.checkpoint,
            options.greedy,
            saved.snapshot.episodes,
            changed,
            policy,
            rules,
        )


def _logged_success(saved: Saved) -> bool:
    with contextlib.suppress(FileNotFoundError), open(saved.run.path / EPISODES, "rb") as log:
        return f"{INFO}{SUCCESS}".encode() in log.readline().strip().split(b",")
    return False
