"""Which GPUs can really run torch.

A process of its own finds out. Once CUDA has started in a process, its forked children cannot use
it, and a broken GPU can leave the process unusable.
"""

import ctypes
import functools
import subprocess
import sys
from typing import NamedTuple

import msgspec

_PATIENCE_SECONDS = 120
_LEAST_FREE_BYTES = 2**29


class Gpus(NamedTuple):
    free_bytes: dict[str, int]  # of each GPU that works, by device name
    problems: dict[str, str]  # with the others; under "cuda" if it is with all of them


def has_driver() -> bool:
    """Far quicker to find out than anything that needs torch."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


@functools.cache
def find_gpus() -> Gpus:
    command = [sys.executable, "-P", __file__]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_PATIENCE_SECONDS, check=True)
        return msgspec.json.decode(done.stdout.rstrip().rpartition(b"\n")[2], type=Gpus)
    except (subprocess.SubprocessError, msgspec.DecodeError):
        return Gpus({}, {"cuda": "torch crashed or hung while it tried the GPU"})


def try_gpus() -> Gpus:
    import torch

    gpus = Gpus({}, {})
    for device in [f"cuda:{index}" for index in range(torch.cuda.device_count())]:
        try:  # a GPU can be listed, yet be too old or too new for this build of torch, or full
            square = torch.ones(8, 8, device=device)
            (square @ square).sum().item()
            if (free := torch.cuda.mem_get_info(device)[0]) < _LEAST_FREE_BYTES:
                raise RuntimeError(f"it has only {free >> 20} MB free")
            gpus.free_bytes[device] = free
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            gpus.problems[device] = f"torch {torch.__version__} cannot use {device}: {cause}"
    if not any(gpus):
        gpus.problems["cuda"] = f"torch {torch.__version__} finds no GPU"
    return gpus


if __name__ == "__main__":
    print(msgspec.json.encode(try_gpus()).decode())
