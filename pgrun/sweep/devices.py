"""Which device a job trains on."""

import importlib.util

import torch

from pgrun.config.schema import Settings
from pgrun.errors import UsageError, missing_extra

# `auto` takes a GPU for this many compiled episodes at once for each core that it would leave idle,
# or for this many parameters.
GPU_EPISODES_PER_CORE, GPU_PARAMETERS = 2048, 1_000_000


def choose_device(
    settings: Settings, compiled: bool, runs: int, parameters: int, cores: int
) -> torch.device:
    if settings.device == "auto":
        many = (
            compiled and runs * (settings.episodes_per_update or 1) >= GPU_EPISODES_PER_CORE * cores
        )
        # One GPU thread plays a whole episode, which a wide network would make slow.
        heavy = not compiled and (parameters >= GPU_PARAMETERS or bool(settings.net.target))
        # The job is weighed first: on a CUDA build, merely looking for a GPU takes time.
        usable = (
            (many or heavy) and (_has_cuda_extra() or not compiled) and torch.cuda.is_available()
        )
        return torch.device("cuda:0" if usable else "cpu")
    if settings.device == "cpu":
        return torch.device("cpu")

    index = int(settings.device.partition(":")[2] or 0)
    if index >= (count := torch.cuda.device_count()):
        raise UsageError(
            f"device={settings.device}, but torch {torch.__version__} finds {count or 'no'} "
            f"GPU{'s' * (count > 1)}. Use device=cpu."
        )
    if compiled and not _has_cuda_extra():
        raise missing_extra("A compiled environment on a GPU", "cuda")
    return torch.device("cuda", index)


def _has_cuda_extra() -> bool:
    return importlib.util.find_spec("numba_cuda") is not None
