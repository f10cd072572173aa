"""The settings that a run with `init.from` takes from the saved one, because they describe its policy."""

from collections.abc import Sequence
from typing import Any

from pgrun.cli.options import typed_keys
from pgrun.config.schema import Settings, flat_items, parse_settings, to_dict
from pgrun.errors import UsageError
from pgrun.text import spelled, typed_path

_OF_THE_POLICY = ("net", "normalize_observations", "init.std", "init.output_scale", "init.bias")


def inherit(settings: Settings, arguments: Sequence[str]) -> Settings:
    if settings.init.origin is None:
        if settings.init.checkpoint != "last":
            raise UsageError(
                "init.checkpoint needs a saved run. Add init.from=DIR, or remove init.checkpoint."
            )
        return settings
    from pgrun.store.origin import open_origin  # which --cfg job need not wait for

    saved = open_origin(settings).checkpoint.settings
    typed = typed_keys(arguments)
    # A saved run's word alone is never enough to import code.
    if saved.net.target and (saved.net.target, saved.net.kwargs) != (
        settings.net.target,
        settings.net.kwargs,
    ):
        raise UsageError(
            f"The saved policy is a {saved.net.target!a}. To start from it, set net._target_ to that "
            f"class{f', with the arguments {saved.net.kwargs!a}' if saved.net.kwargs else ''}."
        )
    tree, theirs = to_dict(settings), to_dict(saved)
    _refuse_other_policy(dict(flat_items(tree)), dict(flat_items(theirs)), typed)
    tree["net"] = theirs["net"] | {"compiled": settings.net.compiled}
    tree["normalize_observations"] = saved.normalize_observations
    own = {"from": str(typed_path(settings.init.origin)), "checkpoint": settings.init.checkpoint}
    tree["init"] = theirs["init"] | own
    if saved.has_critic and "critic.hidden" not in typed:
        tree["critic"]["hidden"] = saved.critic.hidden
    return parse_settings(tree)


def _refuse_other_policy(ours: dict[str, Any], theirs: dict[str, Any], typed: set[str]) -> None:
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
