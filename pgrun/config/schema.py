"""The settings of a run, as a typed schema. Defaults live in conf/; docs/settings.md explains each."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field
from msgspec import inspect as schema

from pgrun.config.trees import Tree, Values, flat_items
from pgrun.messages import UsageError, advice, suggest

MAX_RUNS = 100_000
MAX_PARAMETERS = 200_000_000
# Numbers in one run's batch.
MAX_BATCH_VALUES = 2_000_000_000
# An episode with no limit that lasts this long is taken to be endless.
ENDLESS_STEPS = 1_000_000
# The key of `info` that is logged without being asked for.
SUCCESS = "is_success"
_HUGE = 1e30

# Amounts of episodes, steps or updates. Of several, whichever comes first ends a run.
Budget = dict[str, int]

Returns = Literal["total", "to_go", "discounted_to_go"]
Optimizer = Literal["adam", "sgd"]
Share = Annotated[float, Meta(ge=0, le=1)]
Rate = Annotated[float, Meta(gt=0, le=_HUGE)]
Weight = Annotated[float, Meta(ge=0, le=_HUGE)]
Number = Annotated[float, Meta(ge=-_HUGE, le=_HUGE)]
Amount = Annotated[int, Meta(ge=1, le=10**15)]
Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Steps = Annotated[int, Meta(ge=1, le=10**9)]
Widths = Annotated[list[Annotated[int, Meta(ge=1, le=16_384)]], Meta(max_length=64)]
_POINTS, _SCHEDULED = Meta(min_length=1, max_length=1000), ("lr", "entropy_bonus", "gamma")
InfoKey = Annotated[
    str, Meta(pattern=r'^[^,"\r\n]{1,100}\Z', description="a name with no comma or quotation mark")
]

# Typing any setting of a set replaces all that the recipe gave for it.
BUDGETS = ("episodes", "steps", "updates")
BATCH_SIZES = ("episodes_per_update", "steps_per_update")
# Where and how a run is carried out. These never change what it learns on a given device.
OPERATIONAL = ("num_seeds", "device", "cores", "checkpoint_seconds", "plot", "output_dir")
# The places for users' classes, beside the environment.
PLUGINS = ("net", "baseline", "loss", "weights")
# In an argument's place, {FROM_ENV: "${oc.env:NAME}"} stands for text that must not be saved.
FROM_ENV = "_env_"
# Returns cannot be compared across a difference in a key that starts with one of these.
TASK_KEYS = ("env.id", "env.max_episode_steps", "env.kwargs", "env.wrappers", "env.action_mask")


class _Unused:
    def __repr__(self) -> str:
        return "-"


UNUSED = _Unused()  # the value of a setting that has no effect on a run


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


class Plugin(_Section, frozen=True, kw_only=True):
    """A place where users can name their own class, which gets `kwargs`."""

    target: str | None = field(default=None, name="_target_")
    kwargs: dict[str, Any] = {}

    def imports(self) -> list[str]:
        return [*_targets({"_target_": self.target, "kwargs": self.kwargs})]


class EnvSettings(_Section, frozen=True, kw_only=True):
    id: str
    kwargs: dict[str, Any]
    wrappers: list[Plugin]
    max_episode_steps: Steps | None
    solved_at: Number | None
    compiled: bool
    action_mask: bool | str
    stateless: bool | None = None
    as_index: bool = False  # a Discrete observation is its number, not one-hot. net=table sets it
    log_info: Annotated[list[InfoKey], Meta(max_length=100)] = []

    def imports(self) -> list[str]:
        modules = [self.id.partition(":")[0]] if ":" in self.id else []
        of_wrappers = [name for wrapper in self.wrappers for name in wrapper.imports()]
        return [*modules, *of_wrappers, *_targets(self.kwargs)]


class NetSettings(Plugin, frozen=True, kw_only=True):
    name: str | None = None
    hidden: Widths = field(default_factory=lambda: [64, 64])
    activation: Literal["relu", "tanh"] = "tanh"
    compiled: bool = True
    channel_axis: Literal["first", "last"] | None = None

    @property
    def is_module(self) -> bool:
        """A torch module for each run, rather than the built-in MLP."""
        return bool(self.target) or self.name in ("gru", "conv")


class BaselineSettings(Plugin, frozen=True, kw_only=True):
    name: Literal["none", "mean", "leave_one_out", "running", "linear", "value"] = "none"


class CriticSettings(_Section, frozen=True, kw_only=True):
    lr: Rate
    hidden: Widths
    gradient_steps: Count
    gae_lambda: Share
    bootstrap: bool
    minibatches: Count = 1
    optimizer: Optimizer = "adam"
    time_input: bool = True
    normalize_returns: bool = True


class NaturalSettings(_Section, frozen=True, kw_only=True):
    max_kl: Rate = 0.015
    cg_steps: Count = 10
    damping: Weight = 0.1


class ClippedSettings(_Section, frozen=True, kw_only=True):
    epochs: Count = 10
    minibatches: Count = 16
    epsilon: Rate = 0.2
    max_kl: Rate | None = None


class InitSettings(_Section, frozen=True, kw_only=True):
    std: Rate
    output_scale: Weight
    bias: list[Number] | None
    origin: str | None = field(default=None, name="from")
    checkpoint: Annotated[int, Meta(ge=0, le=10**15)] | str = "last"
    reset_std: bool = False


class ScheduleSettings(_Section, frozen=True, kw_only=True):
    """Values that each setting moves through, linearly, over the budget."""

    lr: Annotated[list[Weight], _POINTS] | None = None
    entropy_bonus: Annotated[list[Weight], _POINTS] | None = None
    gamma: Annotated[list[Share], _POINTS] | None = None
    kwargs: dict[str, Annotated[list[Number], _POINTS]] = {}  # parameters of compiled dynamics

    @property
    def of_learner(self) -> dict[str, list[float]]:
        return {key: values for key in _SCHEDULED if (values := getattr(self, key))}


class Settings(_Section, frozen=True, kw_only=True):
    seed: Annotated[int, Meta(ge=0, le=2**62)]
    num_seeds: Annotated[int, Meta(ge=1, le=MAX_RUNS)]
    env: EnvSettings
    net: NetSettings
    init: InitSettings
    gamma: Share
    lr: Rate
    returns: Returns
    baseline: BaselineSettings
    critic: CriticSettings
    optimizer: Optimizer
    update: Literal["batch", "per_step", "natural", "clipped"]
    natural: NaturalSettings = NaturalSettings()
    clipped: ClippedSettings = ClippedSettings()
    episodes_per_update: Count | None
    steps_per_update: Steps | None
    shared_start: bool
    group_size: Count | None = None
    entropy_bonus: Weight
    normalize_advantages: bool
    normalize_observations: bool
    clip_grad_norm: Rate | None
    lr_decay: bool
    schedule: ScheduleSettings = ScheduleSettings()
    split_long_batches: bool = False
    action_scale_lr: Rate | None = None
    table_decay: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    loss: Plugin
    weights: Plugin = field(default_factory=Plugin)
    episodes: Amount | None
    steps: Amount | None
    updates: Amount | None
    stop_at: Number | None
    eval_every: Amount | None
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

    @property
    def learns_action_scale(self) -> bool:
        return bool(self.action_scale_lr) and not self.net.target

    @property
    def follows_budget(self) -> bool:
        """Whether the run would have begun otherwise under another budget."""
        return self.lr_decay or self.schedule != ScheduleSettings()

    @property
    def part_steps(self) -> int:
        """The least size of each part of a long batch. 0 if batches are never split."""
        return 2 * (self.steps_per_update or 0) * self.split_long_batches

    @property
    def budget(self) -> Budget:
        return {unit: amount for unit in BUDGETS if (amount := getattr(self, unit))}

    @property
    def unused(self) -> dict[str, str]:
        """The settings and sections that have no effect on this run, each with the reason."""
        net, baseline = self.net, self.baseline.target or self.baseline.name
        built_in = [
            "net.hidden",
            "net.activation",
            "init.output_scale",
            "init.bias",
            "action_scale_lr",
        ]
        cases: list[tuple[Any, list[str], str]] = [
            (self.update != "natural", ["natural"], f"update={self.update}"),
            (self.update != "clipped", ["clipped"], f"update={self.update}"),
            (
                self.update == "natural",
                ["lr", "schedule.lr", "optimizer", "clip_grad_norm"],
                "update=natural",
            ),
            (self.schedule.lr, ["lr_decay"], "schedule.lr"),
            *((True, [key], f"schedule.{key}") for key in self.schedule.of_learner),
            (not self.has_critic, ["critic"], f"baseline={baseline}"),
            (self.critic.bootstrap, ["critic.time_input"], "critic.bootstrap=true"),
            (net.name != "conv", ["net.channel_axis"], "a network other than conv"),
            (not net.hidden, ["net.activation"], "no hidden layer"),
            (net.target, built_in, "a network of your own"),
            (self.weights.target, ["returns", "normalize_advantages"], "weights of your own"),
            (
                net.name == "table",
                ["normalize_observations", "critic.hidden", "critic.time_input"],
                "net=table",
            ),
            (net.name != "table", ["table_decay"], f"net={net.target or net.name}"),
            (not self.steps_per_update, ["split_long_batches"], "episodes_per_update"),
            (not self.init.origin, ["init.reset_std"], "init.from=null"),
            (not self.eval_every, ["eval_episodes"], "eval_every=null"),
        ]
        return {key: reason for applies, keys, reason in cases if applies for key in keys}

    @property
    def plugins(self) -> tuple[Plugin, ...]:
        """The learner's places for users' classes."""
        return self.net, self.baseline, self.loss, self.weights

    @property
    def uses_torch(self) -> bool:
        """Even on the CPU."""
        return (
            not self.net.compiled
            or self.net.is_module
            or any(plugin.target for plugin in self.plugins)
        )

    def imports(self) -> list[str]:
        """The Python code that these settings name."""
        return self.env.imports() + [name for plugin in self.plugins for name in plugin.imports()]

    def values(self) -> Values:
        """Every setting but the operational ones."""
        return {key: value for key, value in flat_items(to_dict(self)) if key not in OPERATIONAL}

    def identity(self) -> Values:
        """The configuration: what its seeds have in common. Each choice goes by one name."""
        values, unused = self.values(), self.unused
        for name in PLUGINS:
            built_in = values.pop(f"{name}.name", None)
            values[name] = values.pop(f"{name}._target_") or built_in
        del values["seed"], values["env.as_index"]
        idle = [key for key in values if key in unused or key.partition(".")[0] in unused]
        return values | dict.fromkeys(idle, UNUSED)

    def task(self) -> Values:
        return {
            key: v for key, v in flat_items(to_dict(self.env), "env") if key.startswith(TASK_KEYS)
        }

    def differences(self, other: "Settings") -> list[str]:
        """Compared as text, since to `==` a NaN differs from itself, and 1 is the same as true."""
        ours, theirs = ({(k, repr(v)) for k, v in s.values().items()} for s in (self, other))
        return sorted({key for key, _ in ours ^ theirs})


def _targets(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value.get("_target_"):
        yield str(value["_target_"])
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _targets(item)


def to_dict(settings: Settings | EnvSettings) -> Tree:
    """A copy all the way down, with every value of the type that it was given in."""
    return msgspec.to_builtins(settings, builtin_types=(bytes,))


def parse_settings(given: Mapping[str, Any]) -> Settings:
    """Check `given` against the schema. `1e4` and `"10000"` both count as 10000."""
    try:
        tree = msgspec.to_builtins(dict(given), builtin_types=(bytes,))
    except (TypeError, RecursionError) as error:
        raise UsageError(
            f"A setting cannot be saved ({error}). Use text, numbers, lists and mappings."
        ) from None
    for name in PLUGINS:
        tree[name] = _gather_kwargs(tree.get(name) or {}, name)
    if isinstance(net := tree["net"], dict) and net.get("name") == "auto":
        tree["net"] = net = {key: value for key, value in net.items() if value is not None}
        net["name"] = "medium" if "hidden" in net else "auto"
    if isinstance(env := tree.get("env"), dict) and isinstance(env.get("wrappers"), list):
        wrappers = [{"_target_": w} if isinstance(w, str) else w for w in env["wrappers"]]
        tree["env"] = env | {"wrappers": [_gather_kwargs(wrapper) for wrapper in wrappers]}
    if isinstance(env, dict) and isinstance(env.get("log_info"), str):
        tree["env"]["log_info"] = [env["log_info"]]
    if isinstance(schedule := tree.get("schedule"), dict):
        named = {
            key.rpartition("kwargs.")[2]: v for key, v in flat_items(schedule) if v is not None
        }
        own = {key: named.pop(key) for key in _SCHEDULED if schedule.get(key) is not None}
        tree["schedule"] = own | {"kwargs": named}
    if type(tree.get("output_dir")) in (int, float):
        tree["output_dir"] = str(tree["output_dir"])
    if isinstance(init := tree.get("init"), dict) and type(init.get("from")) in (int, float):
        init["from"] = str(init["from"])
    try:
        return msgspec.convert(tree, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(_explain(str(error), tree)) from None


# A small budget gets smaller batches, so that it still makes this many updates.
_UPDATES, _LEAST_BATCH = 400, 64


def with_budget_and_batch(tree: Tree, typed: Collection[str]) -> Tree:
    """Typed values replace a file's, and a file's replace the recipe's, whatever their unit.

    A typed null only takes that unit away.
    """
    tree = dict(tree)
    for section, units in (("budget", BUDGETS), ("batch", BATCH_SIZES)):
        recipes = tree.pop(section, None) or {}
        if not isinstance(recipes, dict):
            raise UsageError(
                f"{section} is a section of recipe files, not a setting. Set {' or '.join(units)} instead."
            )
        if others := [key for key in recipes if key not in units]:
            raise UsageError(
                f"{section} holds only {' or '.join(units)}. Move {others[0]} to the top level."
            )
        given = {unit: tree[unit] for unit in units if tree.get(unit) is not None}
        recipes = {unit: amount for unit, amount in recipes.items() if unit not in typed}
        if section == "batch" and all(map(recipes.get, units)):
            recipes = _fitting_batch(recipes, tree)
        chosen = {unit: given[unit] for unit in given if unit in typed} or given or recipes
        tree |= dict.fromkeys(units) | chosen
    return tree


def _fitting_batch(sizes: Tree, tree: Tree) -> Tree:
    """Of a recipe that gives both sizes: the one that suits the estimator and the budget."""
    baseline, steps, size = tree.get("baseline"), tree["steps"], sizes["steps_per_update"]
    compares = isinstance(baseline, dict) and baseline.get("name") in ("mean", "leave_one_out")
    if compares or tree.get("returns") == "total" or tree.get("shared_start") or tree["episodes"]:
        return {"episodes_per_update": sizes["episodes_per_update"]}
    if isinstance(steps, int | float) and isinstance(size, int) and 0 < steps < _UPDATES * size:
        size = max(int(steps) // _UPDATES, min(size, _LEAST_BATCH))
    return {"steps_per_update": size}


def _gather_kwargs(node: Any, section: str = "") -> Any:
    """As in Hydra, the keys beside `_target_` are its arguments, bar those of a built-in choice."""
    if not isinstance(node, dict) or not node.get("_target_"):
        return node
    choices = {"net": ("name", "hidden", "activation", "channel_axis"), "baseline": ("name",)}
    built_in = choices.get(section, ()) if "name" in node else ()
    settings = ("compiled",) if section == "net" else ()
    own = {key: value for key, value in node.items() if key in ("_target_", *settings)}
    extra = {k: v for k, v in node.items() if k not in ("kwargs", *own, *built_in)}
    return own | {"kwargs": (node.get("kwargs") or {}) | extra}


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
    choices = map(str, kind.values) if isinstance(kind, schema.LiteralType) else ()
    hint = suggest(str(value), choices, otherwise="")
    key, expected = ".".join(path), _describe(kind)
    if isinstance(value, list) and not expected.startswith("a list"):
        hint = advice("", f'To try each value, pass sweep={{"{key}": {value}}}.')
    return f"{key}={value} is not allowed: it must be {expected}. {hint}".strip()


def unknown_setting(key: str) -> str:
    def keys(kind: Any, prefix: str) -> Iterator[str]:
        for entry in getattr(kind, "fields", ()):
            yield prefix + entry.encode_name
            yield from keys(entry.type, f"{prefix}{entry.encode_name}.")

    listed = advice("See pgrun --help.", "docs/settings.md lists them.")
    hint = suggest(key, ["experiment", *keys(schema.type_info(Settings), "")], listed)
    return f"There is no setting {key}. {hint}"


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
        case schema.DictType(value_type=schema.ListType()):
            return f"for each parameter {_describe(kind.value_type)}"
        case schema.FloatType():
            return "a finite number"
        case schema.BoolType():
            return "true or false"
        case schema.NoneType():
            return "null"
        case schema.StrType():
            return "text"
    return "a mapping of names to values"


def missing_key(key: str, may_be_added: bool = False) -> UsageError:
    if may_be_added or ".kwargs" in key:
        fix = advice(f"as +{key}=…", f'with the key "+{key}".')
        return UsageError(f"{key} is not in the config yet. Add it {fix}")
    return UsageError(unknown_setting(key))
