"""Which devices a job trains on."""

from pgrun.config.checks import parameter_count
from pgrun.config.schema import Settings
from pgrun.envs.catalogue import EnvFacts
from pgrun.errors import UsageError
from pgrun.policy.backend import Backend
from pgrun.policy.policy import Policy
from pgrun.sweep import gpus
from pgrun.system.notices import notify
from pgrun.system.numerics import repeatable_numerics

# Multiply-adds for each step, from which a GPU is expected to gain.
GPU_STEP_COST = 1_000_000


def choose_devices(settings: Settings, env: EnvFacts) -> list[str]:
    """The CPU, or the GPUs to spread the job's runs over."""
    if settings.device == "cpu":
        return ["cpu"]
    if settings.device == "auto":
        return _gpus_if_they_gain(settings, env) or ["cpu"]
    working, problems = gpus.find_gpus()
    if chosen := [gpu for gpu in working if settings.device in ("cuda", gpu)]:
        return chosen
    if working and settings.device not in problems:
        raise UsageError(
            f"device={settings.device}, but the GPUs that work are {', '.join(working)}. Choose one of them."
        )
    problem = problems.get(settings.device) or next(iter(problems.values()))
    raise UsageError(f"device={settings.device}, but {problem}. Use device=cpu.")


def _gpus_if_they_gain(settings: Settings, env: EnvFacts) -> list[str]:
    # The quick questions come first, since trying a GPU takes seconds.
    if settings.net.is_module:
        may_gain = gpus.has_driver() and _module_cost(settings, env) >= GPU_STEP_COST
    else:
        may_gain = parameter_count(settings, env) >= GPU_STEP_COST and gpus.has_driver()
    if not may_gain:
        return []
    working, problems = gpus.find_gpus()
    if not working:
        notify(f"Training on the CPU, since {next(iter(problems.values()))}.")
    return list(working)


def _module_cost(settings: Settings, env: EnvFacts) -> int:
    try:
        with repeatable_numerics(uses_torch=True):
            return Policy([settings], env, Backend(settings)).network.step_cost
    except Exception:  # the run will meet the same error, and fail alone
        return 0
