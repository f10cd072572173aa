"""`init.from`: the saved policy that a new run starts from, and the settings that come with it."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pgrun.config.schema import Settings, parse_settings, to_dict
from pgrun.config.trees import Values
from pgrun.envs.catalogue import EnvCatalogue
from pgrun.envs.saved_spaces import check_spaces_fit
from pgrun.errors import UsageError
from pgrun.plugins.digests import DATA
from pgrun.store.checkpoint import read_checkpoint
from pgrun.store.run import CHECKPOINT, Run, run_paths, setting_folder
from pgrun.text import shown_path, spelled, typed_path

_OF_THE_POLICY = ("net", "normalize_observations", "init.std", "init.output_scale", "init.bias")


def inherit(settings: Settings, typed: set[str]) -> Settings:
    """With the saved run's settings that describe its policy."""
    if settings.init.origin is None:
        if settings.init.checkpoint != "last":
            raise UsageError(
                "init.checkpoint needs a saved run. Add init.from=DIR, or remove init.checkpoint."
            )
        return settings
    saved, net = read_checkpoint(_origin_directory(settings)).settings, settings.net
    # A saved run's word alone is never enough to import code.
    if saved.net.target and (saved.net.target, saved.net.kwargs) != (net.target, net.kwargs):
        raise UsageError(
            f"The saved policy is a {saved.net.target!a}. To start from it, set net._target_ to that "
            f"class{f', with the arguments {saved.net.kwargs!a}' if saved.net.kwargs else ''}."
        )
    _refuse_other_policy(settings.values(), saved.values(), typed)
    tree, theirs = to_dict(settings), to_dict(saved)
    tree["net"] = theirs["net"] | {"compiled": net.compiled}
    tree["normalize_observations"] = saved.normalize_observations
    own = {"from": str(typed_path(settings.init.origin)), "checkpoint": settings.init.checkpoint}
    tree["init"] = theirs["init"] | own
    if saved.has_critic and "critic.hidden" not in typed:
        tree["critic"]["hidden"] = saved.critic.hidden
    return parse_settings(tree)


def _refuse_other_policy(ours: Values, theirs: Values, typed: set[str]) -> None:
    """Typed settings would otherwise be ignored."""
    if "net" in typed and ours["net.name"] != "auto":
        typed = typed | {"net.hidden", "net.activation", "net._target_"}
        typed |= {"net.name"} if {"gru", "conv"} & {ours["net.name"], theirs["net.name"]} else set()
    for key in sorted(typed - {"net.compiled"}, key=lambda key: (key != "net.name", key)):
        if key.startswith(_OF_THE_POLICY) and ours.get(key) != theirs.get(key):
            raise UsageError(
                f"The saved policy has {key.removesuffix('.name')}={spelled(theirs.get(key))}, "
                f"and init.from keeps it. Remove the setting that makes it {spelled(ours.get(key))}."
            )


def with_origins(runs: Sequence[Run], envs: EnvCatalogue) -> list[Run]:
    """Record the policy that each run starts from. It must fit the run's environment."""

    @functools.cache
    def opened(directory: Path, which: str) -> tuple[dict[str, Any], str | None]:
        origin = read_checkpoint(directory).choose(which)
        facts = {"directory": str(directory), "episodes": origin.episodes, "digest": origin.digest}
        return facts, origin.spaces

    @functools.cache
    def version(named: str) -> str:
        """Of all the seeds there, so that the runs which start from them are one configuration."""
        paths = [
            path for path in run_paths(Path(named)) or [Path(named)] if (path / CHECKPOINT).exists()
        ]
        digests = "".join(opened(path, "last")[0]["digest"] for path in paths)
        return hashlib.sha256(digests.encode()).hexdigest()[:8]

    def recorded(run: Run) -> Run:
        if not (init := run.settings.init).origin:
            return run
        started_from, spaces = opened(
            directory := _origin_directory(run.settings), str(init.checkpoint)
        )
        check_spaces_fit(
            spaces, envs(run.settings.env, run.variables).spaces, shown_path(directory)
        )
        learner = run.record.learner | {f"{DATA}init.from": version(init.origin)}
        record = replace(run.record, started_from=started_from, learner=learner)
        return dataclasses.replace(run, record=record)

    return list(map(recorded, runs))


def _origin_directory(settings: Settings) -> Path:
    """The run that `init.from` names, or of a setting's seeds, the one with this run's seed."""
    root = typed_path(str(settings.init.origin))
    for folder in (root, root / f"seed_{settings.seed}"):
        if (folder / CHECKPOINT).exists():
            return folder
    if len(paths := run_paths(root)) == 1:
        return paths[0]
    named = f"init.from={shown_path(root)}"
    if not paths:
        raise UsageError(f"{named} holds no pgrun run.")
    if setting_folder(paths[0]) == root:
        raise UsageError(
            f"{named} has no checkpoint for seed {settings.seed}. Use its seeds, or start every seed "
            f"from one run, such as {shown_path(paths[0])}"
        )
    raise UsageError(
        f"{named} holds several settings. Name one run, or one setting's folder of seeds, such as "
        f"{shown_path(setting_folder(paths[0]))}"
    )
