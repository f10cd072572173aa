"""Group runs into populations that bound memory and fill the cores, and choose their devices."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from pgrun.config.checks import batch_steps, parameter_count
from pgrun.config.schema import Settings
from pgrun.envs.catalogue import EnvCatalogue, EnvFacts
from pgrun.messages import UsageError, notify
from pgrun.plugins.generators import repeatable_numerics
from pgrun.policy.policy import GPU_STEP_COST, Backend, Policy
from pgrun.runner import gpus
from pgrun.store.run import Run
from pgrun.system.processes import with_variables
from pgrun.text import grouped

# Settings with a value for each run of a population.
_PER_RUN = {
    "seed", "gamma", "lr", "critic.lr", "critic.gae_lambda", "entropy_bonus", "init.std",
    "init.output_scale", "init.bias", "episodes", "steps", "updates", "stop_at", "env.solved_at",
    "natural.max_kl", "natural.damping", "clipped.epsilon",
}  # fmt: skip
# The same, provided that they are on for all or off for all.
_PER_RUN_IF_SET = {"episodes_per_update", "steps_per_update", "clip_grad_norm", "eval_every"}

_POPULATION_BYTES = 256 * 2**20
# Past these, a larger population on the CPU only falls out of cache, or holds more environments open.
_MOST_COMPILED, _MOST_GYMNASIUM = 128, 32


@dataclasses.dataclass(frozen=True)
class Population:
    """Runs that train as one computation, on one device."""

    runs: list[Run]
    device: str
    is_stateless: bool = True  # its environment

    @property
    def uses_torch(self) -> bool:
        return self.device != "cpu" or self.runs[0].settings.uses_torch


def _what_must_be_shared(run: Run) -> str:
    shared = {
        key: value is None if key in _PER_RUN_IF_SET else _shape(key, value)
        for key, value in run.settings.values().items()
        if key not in _PER_RUN
    }
    return repr((shared, run.settings.device, run.settings.checkpoint_seconds))


def _shape(key: str, value: object) -> object:
    """Runs may have schedules of their own, if those are equally long."""
    return len(value) if key.startswith("schedule.") and isinstance(value, list) else value


def _trains_alone(settings: Settings, device: str) -> bool:
    """Modules and users' classes hold one run. On a CPU, torch would round by a run's neighbours."""
    is_users = settings.net.is_module or any(plugin.target for plugin in settings.plugins)
    return is_users or (settings.uses_torch and device == "cpu")


def _largest_population(runs: Sequence[Run], env: EnvFacts, device: str) -> int:
    shared = runs[0].settings
    if _trains_alone(shared, device) or not env.is_stateless:
        return 1
    each = max(_bytes_per_run(run.settings, env, device) for run in runs)
    if device != "cpu":
        return max(gpus.find_gpus().free_bytes[device] // 2 // each, 1)
    most = _MOST_COMPILED if env.dynamics else _MOST_GYMNASIUM
    return max(min(_POPULATION_BYTES // each, most), 1)


def _bytes_per_run(settings: Settings, env: EnvFacts, device: str) -> int:
    width = env.values_per_step
    if device != "cpu":  # where autograd keeps every hidden value
        width += sum(settings.net.hidden) + sum(settings.critic.hidden) * settings.has_critic
    values = width * batch_steps(settings, min(env.max_episode_steps or env.likely_length, 10_000))
    # Copies of the parameters: optimiser, gradient and kept policies. Of the batch: log and sorting.
    return 4 * (20 * parameter_count(settings, env) + 6 * values)


def populations_of(runs: Sequence[Run], envs: EnvCatalogue, cores: int) -> list[Population]:
    populations, groups, load = [], grouped(runs, _what_must_be_shared), Counter[str]()
    for group in groups:
        shared = group[0].settings
        env = envs(shared.env, group[0].variables)
        devices = choose_devices(shared, env, len(runs))
        count = -(-len(group) // min(_largest_population(group, env, device) for device in devices))
        places = cores if devices == ["cpu"] else len(devices)
        # With many groups there is work for every place already, and splitting only adds overhead.
        if count > 1 or len(groups) < 2 * places:
            count = min(count + -count % places, len(group))
        # Dealt in turn, so that each gets its share of the slow settings.
        for index in range(count):
            device = min(devices, key=load.__getitem__)
            populations.append(Population(group[index::count], device, env.is_stateless))
            load[device] += 1
    return populations


def check_devices(runs: Sequence[Run], envs: EnvCatalogue) -> None:
    """Refuse a GPU that is not there, before anything is written."""
    with with_variables(runs[0].variables):
        populations_of(
            [run for run in runs if run.settings.device.startswith("cuda")], envs, cores=1
        )


def choose_devices(settings: Settings, env: EnvFacts, runs: int) -> list[str]:
    """The CPU, or the GPUs to spread a job over. The whole command has so many `runs`."""
    if settings.device == "cpu":
        return ["cpu"]
    if settings.device == "auto":
        return _gpus_if_they_gain(settings, env, runs) or ["cpu"]
    working, problems = gpus.find_gpus()
    if chosen := [gpu for gpu in working if settings.device in ("cuda", gpu)]:
        return chosen
    if working and settings.device not in problems:
        raise UsageError(
            f"device={settings.device}, but the GPUs that work are {', '.join(working)}. Choose one of them."
        )
    problem = problems.get(settings.device) or next(iter(problems.values()))
    raise UsageError(f"device={settings.device}, but {problem}. Use device=cpu.")


def _gpus_if_they_gain(settings: Settings, env: EnvFacts, runs: int) -> list[str]:
    """Never for users' classes, which may not be written for one."""
    # The quick questions come first, since trying a GPU takes seconds.
    cost = parameter_count(settings, env)
    if any(plugin.target for plugin in settings.plugins):
        return []
    if settings.net.name == "conv" and gpus.has_driver():  # each weight is used at many places
        with repeatable_numerics(uses_torch=True):
            cost = Policy([settings], env, Backend(settings)).network.step_cost
    if cost < GPU_STEP_COST or not gpus.has_driver():
        return []
    working, problems = gpus.find_gpus()
    if not working:
        notify(f"Training on the CPU, since {next(iter(problems.values()))}.")
    # Runs that waited for a GPU would lose more than they gained: on the CPU, each has a core.
    return list(working) if runs <= len(working) else []
