"""Where the built-in networks run: compiled on the CPU, or in torch."""

import numpy as np

from pgrun.config.schema import Settings
from pgrun.kernels.threads import Threads
from pgrun.policy.chunks import InChunks
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.network import Architecture, Network

_GPU_CHUNK_SCALE = 8


class Backend:
    """Makes the built-in networks: compiled where that is allowed, and otherwise in torch."""

    def __init__(self, settings: Settings, device: str = "cpu", threads: int = 1) -> None:
        self.device, self.threads = device, Threads(threads)
        self.is_compiled = settings.net.compiled and device == "cpu"

    def mlp(self, architecture: Architecture, initial: np.ndarray, constants: int = 0) -> Network:
        if self.is_compiled:
            return CompiledMlp(architecture, initial, constants, self.threads)
        from pgrun.policy.torch_mlp import TorchMlp

        return TorchMlp(architecture, initial, constants, self.device)

    def in_chunks(self, network: Network, input_size: int) -> Network:
        if self.device != "cpu":
            return InChunks(network, input_size, Threads(), _GPU_CHUNK_SCALE)
        shares_itself = isinstance(network, CompiledMlp)
        return InChunks(network, input_size, Threads() if shares_itself else self.threads)
