"""What the terminal shows while training: the estimator in effect, and one progress bar."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from tqdm import tqdm

from pgrun.config.schema import BATCH_SIZES, BUDGETS, UNUSED, Settings
from pgrun.envs.catalogue import EnvCatalogue
from pgrun.messages import announce, caller
from pgrun.runner.populations import Population
from pgrun.store.run import STUDY, Run, setting_folder
from pgrun.system.processes import usable_cores
from pgrun.text import counted, for_shell, shown_path, spelled
from pgrun.training.loop import Progress

_PLAIN_LINE_SECONDS = 10
_EXTRAS = (
    "entropy_bonus", "normalize_advantages", "normalize_observations", "clip_grad_norm", "lr_decay",
    "shared_start", "group_size", "split_long_batches", "action_scale_lr", "table_decay",
)  # fmt: skip


def resume_command(root: Path, runs: Sequence[Run]) -> str:
    names_code = (root / STUDY).exists() or any(run.settings.imports() for run in runs)
    trust = ["--trust"] if names_code else []
    return for_shell("pgrun", "resume", shown_path(root), *trust)


def _facts(settings: Settings, compiled: bool) -> dict[str, dict[str, Any]]:
    """The banner's lines. None leaves a setting out."""
    env, net, values = settings.env, settings.net, settings.identity()

    def in_effect(*keys: str) -> dict[str, Any]:
        return {key: values[key] for key in keys if values[key] is not UNUSED}

    return {
        "Environment": {
            "id": env.id,
            "max_episode_steps": env.max_episode_steps,
            "compiled": compiled,
            "wrappers": [wrapper.target for wrapper in env.wrappers] or None,
            "action_mask": env.action_mask or None,
            "stateless": env.stateless,
        },
        "Network": {"_target_": net.target, "init.from": settings.init.origin}
        if net.target
        else {
            "net": net.name if net.is_module or env.as_index else None,
            "hidden": net.hidden,
            "activation": net.activation if net.hidden else None,
            "compiled": net.compiled and None,
            "init.from": settings.init.origin,
        },
        "Estimator": {
            "returns": settings.returns,
            "baseline": settings.baseline.target or settings.baseline.name,
            **in_effect("gamma", *BATCH_SIZES, "critic.gae_lambda", "critic.bootstrap"),
        },
        "Extras": in_effect(*_EXTRAS, *(key for key in values if key.startswith("schedule.")))
        | {"loss": settings.loss.target, "weights": settings.weights.target},
        "Optimiser": in_effect(
            "optimizer", "lr", "update", *(k for k in values if k.startswith(f"{settings.update}."))
        ),
        "Budget": in_effect(*BUDGETS, "stop_at"),
    }


def _listed(values: Iterable[Any]) -> str:
    texts = dict.fromkeys(spelled(value) for value in values if value is not None)
    return ",".join(texts) if len(texts) <= 6 else f"({len(texts)} values)"


def banner(runs: Sequence[Run], envs: EnvCatalogue) -> str:
    """Settings that differ between runs show all their values."""
    samples = {setting_folder(run.path): run for run in runs}.values()
    facts = [_facts(r.settings, bool(envs(r.settings.env, r.variables).dynamics)) for r in samples]
    lines = []
    for title in facts[0]:
        keys = dict.fromkeys(key for fact in facts for key in fact[title])
        columns = {key: [fact[title].get(key) for fact in facts] for key in keys}
        parts = [
            f"{key}={_listed(values)}"
            for key, values in columns.items()
            if (any(values) if title == "Extras" else _listed(values))
        ]
        lines.append(f"{title:<12} {' '.join(parts) or 'none'}")
    first, cores = runs[0].settings, usable_cores(runs[0].settings.cores).count
    shares_episodes = (first.episodes_per_update or 2) > 1
    is_undeclared = (
        first.env.stateless is None and not envs(first.env, runs[0].variables).is_stateless
    )
    if len(runs) == 1 < cores and shares_episodes and is_undeclared:
        lines.append(
            f"Cores        Using 1 of {cores}. If an episode depends only on its seed and actions, "
            "env.stateless=true uses all."
        )
    return "\n".join(lines)


class _Bar(tqdm):
    monitor_interval = 0  # no thread left behind in the caller's process


_Bar.set_lock(threading.RLock())


class Display:
    """A bar on a terminal or in a notebook; otherwise a plain line now and then."""

    def __init__(self, populations: Sequence[Population]) -> None:
        paths = [run.path for population in populations for run in population.runs]
        self._rows = {path: row for row, path in enumerate(paths)}
        self._table = np.zeros((4, len(paths)))  # as in Progress
        # Each run's share done and steps, as in its first report.
        self._at_start = np.full((2, len(paths)), np.nan)
        self._is_compiling = False
        self._said: set[str] = set()
        self._began = self._printed = time.monotonic()
        devices = ", ".join(dict.fromkeys(population.device for population in populations))
        announce(f"Training {counted(len(paths), 'run')} on {devices}")
        is_live = not caller.get().is_quiet and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._bar = _Bar(
            total=1, disable=not is_live, leave=False, dynamic_ncols=True,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
        )  # fmt: skip

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._bar.close()

    def say_once(self, text: str, key: str | None = None) -> None:
        if (key or text) not in self._said:
            self._said.add(key or text)
            with contextlib.suppress(OSError):
                self._bar.write(text, file=sys.stderr)

    def note_compiling(self) -> None:
        if not caller.get().is_quiet:
            self.say_once("Compiling for a few seconds. Later runs of this kind start at once.")
        self._is_compiling = True

    def give_up(self, run: Run) -> None:
        self._table[0, self._rows[run.path]] = 1

    def update(self, population: Population, progress: Progress) -> None:
        rows = [self._rows[run.path] for run in population.runs]
        self._table[:, rows] = progress
        if self._is_compiling and progress.steps.any():  # that wait says nothing of the speed
            self._at_start[:], self._is_compiling = np.nan, False
            self._began = self._printed = time.monotonic()
        self._at_start[:, rows] = np.fmin(
            self._at_start[:, rows], (progress.share_done, progress.steps)
        )
        now = time.monotonic()
        if not self._bar.disable:
            self._bar.n = self._table[0].mean()
            self._bar.set_description_str(self._describe(now - self._began))
        elif now - self._printed >= _PLAIN_LINE_SECONDS:
            self._printed = now
            announce(f"{self._table[0].mean():4.0%} {self._describe(now - self._began)}")

    def _describe(self, seconds: float) -> str:
        shares, episodes, steps, returns = self._table
        gained, stepped = np.nansum((shares, steps) - self._at_start, axis=1)
        known = returns[(episodes > 0) & np.isfinite(returns)]
        left = tqdm.format_interval(seconds * (1 - shares).sum() / gained) if gained else "?"
        return (
            f"{int(episodes.sum()):,} episodes, return {known.mean() if known.size else 0:.4g}, "
            f"{tqdm.format_sizeof(stepped / max(seconds, 1e-3))} steps/s, {left} left"
        )
