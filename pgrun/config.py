"""The settings of a run, as a typed schema. Defaults live in conf/; docs/settings.md explains each."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field
from msgspec import inspect as schema

from pgrun.errors import UsageError, suggest

# A run's score, and whether it has solved its task, go by the mean of this many latest returns.
RECENT_EPISODES = 100
MAX_RUNS = 100_000
MAX_PARAMETERS = 200_000_000
# Numbers in one run's batch.
MAX_BATCH_VALUES = 4_000_000_000
_HUGE = 1e30

Share = Annotated[float, Meta(ge=0, le=1)]
Rate = Annotated[float, Meta(gt=0, le=_HUGE)]
Weight = Annotated[float, Meta(ge=0, le=_HUGE)]
Number = Annotated[float, Meta(ge=-_HUGE, le=_HUGE)]
Budget = Annotated[int, Meta(ge=1, le=10**15)]
Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Steps = Annotated[int, Meta(ge=1, le=10**9)]
Widths = Annotated[list[Annotated[int, Meta(ge=1, le=16_384)]], Meta(max_length=64)]

# Typing any setting of a set replaces all that the recipe gave for it.
BUDGETS = ("episodes", "steps", "updates")
BATCH_SIZES = ("episodes_per_update", "steps_per_update")


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


class Plugin(_Section, frozen=True, kw_only=True):
    """A place where users can name their own class, which gets `kwargs`."""

    target: str | None = field(default=None, name="_target_")
    kwargs: dict[str, Any] = {}


class Env(_Section, frozen=True, kw_only=True):
    id: str
    kwargs: dict[str, Any]
    wrappers: list[Plugin]
    max_episode_steps: Steps | None
    solved_at: Number | None
    compiled: bool
    action_mask: bool


class Net(Plugin, frozen=True, kw_only=True):
    name: str | None = None
    hidden: Widths = field(default_factory=lambda: [64, 64])
    activation: Literal["relu", "tanh"] = "tanh"


class Baseline(Plugin, frozen=True, kw_only=True):
    name: Literal["none", "mean", "leave_one_out", "running", "linear", "value"] = "none"


class Critic(_Section, frozen=True, kw_only=True):
    lr: Rate
    hidden: Widths
    gradient_steps: Count
    gae_lambda: Share
    bootstrap: bool


class Init(_Section, frozen=True, kw_only=True):
    std: Rate
    output_scale: Weight
    bias: list[Number] | None


class Settings(_Section, frozen=True, kw_only=True):
    seed: Annotated[int, Meta(ge=0, le=2**62)]
    num_seeds: Annotated[int, Meta(ge=1, le=MAX_RUNS)]
    env: Env
    net: Net
    init: Init
    gamma: Share
    lr: Rate
    returns: Literal["total", "to_go", "discounted_to_go"]
    baseline: Baseline
    critic: Critic
    optimizer: Literal["adam", "sgd"]
    update: Literal["batch", "per_step"]
    episodes_per_update: Count | None
    steps_per_update: Steps | None
    shared_start: bool
    entropy_bonus: Weight
    normalize_advantages: bool
    normalize_observations: bool
    clip_grad_norm: Rate | None
    lr_decay: bool
    loss: Plugin
    episodes: Budget | None
    steps: Budget | None
    updates: Budget | None
    stop_at: Number | None
    eval_every: Budget | None
    eval_episodes: Count
    device: Annotated[
        str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N")
    ]
    cores: Annotated[int, Meta(ge=1, le=4096)] | None
    checkpoint_seconds: Weight
    plot: bool
    output_dir: str | None

    @property
    def has_critic(self) -> bool:
        return self.baseline.name == "value" and not self.baseline.target

    def imports(self) -> list[str]:
        """The Python code that these settings name."""
        plugins = (*self.env.wrappers, self.net, self.baseline, self.loss)
        modules = [self.env.id.partition(":")[0]] if ":" in self.env.id else []
        return modules + [plugin.target for plugin in plugins if plugin.target]


# Where and how a run is carried out. These never change what it learns on a given device.
OPERATIONAL = ("num_seeds", "device", "cores", "checkpoint_seconds", "plot", "output_dir")


def to_dict(settings: Settings) -> dict[str, Any]:
    return msgspec.to_builtins(settings)


def defining_values(settings: Settings) -> dict[str, Any]:
    """The settings that say what experiment this is, under their dotted keys."""
    return {key: value for key, value in flat_items(to_dict(settings)) if key not in OPERATIONAL}


def flat_items(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every leaf under its dotted key."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flat_items(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def parse_settings(given: Mapping[str, Any]) -> Settings:
    """Check `given` against the schema. `1e4` and `"10000"` both count as 10000."""
    tree = dict(given)
    for name in ("net", "baseline", "loss"):
        tree[name] = _gather_kwargs(tree.get(name) or {})
    if isinstance(env := tree.get("env"), dict) and isinstance(env.get("wrappers"), list):
        wrappers = [{"_target_": w} if isinstance(w, str) else w for w in env["wrappers"]]
        tree["env"] = env | {"wrappers": [_gather_kwargs(wrapper) for wrapper in wrappers]}
    if type(tree.get("output_dir")) in (int, float):
        tree["output_dir"] = str(tree["output_dir"])
    try:
        return msgspec.convert(tree, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(_explain(str(error), tree)) from None


def _gather_kwargs(node: Any) -> Any:
    """As in Hydra, the keys beside `_target_` are its arguments, bar those of a built-in choice."""
    if not isinstance(node, dict) or not node.get("_target_"):
        return node
    built_in = ("name", "hidden", "activation") if "name" in node else ()
    extra = {k: v for k, v in node.items() if k not in ("_target_", "kwargs", *built_in)}
    return {"_target_": node["_target_"], "kwargs": (node.get("kwargs") or {}) | extra}


def _explain(message: str, tree: Mapping[str, Any]) -> str:
    """Restate msgspec's complaint in terms of the key that the user typed."""
    problem, _, place = message.partition(" - at `$")
    path = re.findall(r"\.(\w+)", place.partition("[")[0])
    kind: Any = schema.type_info(Settings)
    value: Any = tree
    for name in path:
        kind = next(entry.type for entry in kind.fields if entry.encode_name == name)
        value = value[name]
    if match := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", problem):
        key = ".".join([*path, match[2]])
        if match[1].startswith("missing"):
            return f"The setting {key} is missing."
        return unknown_setting(key)
    hint = (
        suggest(str(value), map(str, kind.values)) if isinstance(kind, schema.LiteralType) else ""
    )
    nearest = f" {hint}" if hint.endswith("?") else ""
    return f"{'.'.join(path)}={value} is not allowed: it must be {_describe(kind)}.{nearest}"


def unknown_setting(key: str) -> str:
    def keys(kind: Any, prefix: str) -> Iterator[str]:
        for entry in getattr(kind, "fields", ()):
            yield prefix + entry.encode_name
            yield from keys(entry.type, f"{prefix}{entry.encode_name}.")

    hint = suggest(key, ["experiment", *keys(schema.type_info(Settings), "")])
    return f"There is no setting {key}. {hint if hint.endswith('?') else 'See pgrun --help.'}"


def _describe(kind: Any) -> str:
    match kind:
        case schema.Metadata():
            return str((kind.extra_json_schema or {})["description"])
        case schema.UnionType():
            return ", or ".join(map(_describe, kind.types))
        case schema.LiteralType():
            return f"one of {', '.join(map(str, kind.values))}"
        case schema.IntType():
            return f"a whole number from {kind.ge} to {kind.le:,}"
        case schema.FloatType(gt=0):
            return "a finite number above 0"
        case schema.FloatType(ge=0):
            return "a number from 0 to 1" if kind.le == 1 else "a finite number, 0 or more"
        case schema.ListType():
            return f"a list such as [a,b], each item {_describe(kind.item_type)}"
        case schema.FloatType():
            return "a finite number"
        case schema.BoolType():
            return "true or false"
        case schema.NoneType():
            return "null"
        case schema.StrType():
            return "text"
    return "a mapping of names to values"


def check_combination(settings: Settings) -> None:
    """Refuse estimators that have no meaning. `env.max_episode_steps` must be resolved."""
    if not any(getattr(settings, name) for name in BUDGETS):
        raise UsageError("There is no budget. Set episodes, steps or updates.")
    if sum(getattr(settings, name) is not None for name in BATCH_SIZES) != 1:
        raise UsageError(
            "Set one of episodes_per_update and steps_per_update, and the other to null."
        )

    limit = settings.env.max_episode_steps or math.inf
    if settings.steps_per_update:
        may_be_one = settings.steps_per_update <= limit
        more_episodes = f"Set steps_per_update above the episode limit of {limit}"
    else:
        may_be_one = settings.episodes_per_update == 1
        more_episodes = "Set episodes_per_update to 2 or more"

    if may_be_one and settings.baseline.name in ("mean", "leave_one_out"):
        raise UsageError(
            f"baseline={settings.baseline.name} compares the episodes of a batch, and a batch of "
            f"one has none to compare. {more_episodes}, or use baseline=running."
        )
    if settings.returns == "total" and settings.has_critic and settings.critic.gae_lambda < 1:
        raise UsageError(
            "returns=total gives all steps one weight, while GAE gives each its own. "
            "Set critic.gae_lambda=1, or use returns=to_go."
        )
    if may_be_one and settings.returns == "total" and settings.normalize_advantages:
        raise UsageError(
            "With returns=total, normalising a batch of one episode makes every weight 0. "
            f"{more_episodes}, or set normalize_advantages=false."
        )
    if settings.update == "per_step" and settings.episodes_per_update != 1:
        raise UsageError(
            "update=per_step walks through a single episode. "
            "Set episodes_per_update=1, or use update=batch."
        )
    if settings.has_critic and settings.critic.bootstrap and settings.gamma == 1:
        raise UsageError(
            "At gamma=1 the future beyond the time limit has no finite value. "
            "Set gamma below 1, or critic.bootstrap=false."
        )
