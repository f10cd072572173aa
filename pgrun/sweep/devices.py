"""Which device a job trains on."""

import ctypes
import sys

from pgrun.config.schema import Settings
from pgrun.errors import UsageError

GPU_PARAMETERS = 1_000_000


def choose_device(settings: Settings, parameters: int) -> str:
    # The job is weighed first: importing torch and looking for a GPU take time.
    may_gain = parameters >= GPU_PARAMETERS or settings.net.target
    if settings.device == "cpu" or (settings.device == "auto" and not may_gain):
        return "cpu"
    if settings.device == "auto":
        return "cuda:0" if _has_gpu() else "cpu"
    import torch

    index = int(settings.device.partition(":")[2] or 0)
    if index >= (count := torch.cuda.device_count()):
        raise UsageError(
            f"device={settings.device}, but torch {torch.__version__} finds {count or 'no'} "
            f"GPU{'s' * (count > 1)}. Use device=cpu."
        )
    return f"cuda:{index}"


def _has_gpu() -> bool:
    # torch takes a second to import, and cannot use a card whose driver does not load.
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()
