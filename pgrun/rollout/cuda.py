"""Rollouts of compiled dynamics on a GPU: one thread plays one whole episode."""

import functools
from types import FunctionType
from typing import Any

import numpy as np
import torch
from numba import config, cuda

from pgrun.envs.catalogue import EnvFacts
from pgrun.envs.dynamics import Dynamics
from pgrun.kernels import single_lane
from pgrun.kernels.link import link
from pgrun.policy.mlp_kernels import row_length
from pgrun.policy.policy import Policy
from pgrun.rollout.acting import RUN
from pgrun.rollout.base import Rollout
from pgrun.rollout.batch import Batch
from pgrun.rollout.episode_loop import bindings, play_together

# One warp a block spreads a few thousand episodes over every multiprocessor.
_THREADS_PER_BLOCK = 32
_device_functions: dict[str, Any] = {}


def _claim_rows(cursor: Any, count: int) -> int:
    return cuda.atomic.add(cursor, 0, count)


def play_kernel(dynamics: Dynamics) -> Any:
    """The CPU's episode loop, with scalar arithmetic and an atomic cursor into the shared log."""
    scalar = {name: value for name, value in vars(single_lane).items() if not name.startswith("_")}
    replace = scalar | bindings(dynamics) | {"claim_rows": _claim_rows}
    return _kernel_around(link(play_together, _compile_for_device, replace))


def _compile_for_device(function: FunctionType) -> Any:
    if function.__qualname__ not in _device_functions:
        _device_functions[function.__qualname__] = cuda.jit(device=True)(function)
    return _device_functions[function.__qualname__]


@functools.cache
def _kernel_around(play: Any) -> Any:
    def kernel(task: Any, network: Any, space: Any, books: Any, log: Any, scratch: Any) -> None:
        episode = cuda.grid(1)
        if episode < len(task[0]):
            play(episode, episode + 1, task, network, space, books, log, scratch[episode])

    return cuda.jit(kernel)


class CudaRollout(Rollout):
    def __init__(self, policy: Policy, env: EnvFacts, greedy: bool = False) -> None:
        super().__init__(policy, env, greedy)
        assert env.dynamics
        self._kernel = play_kernel(env.dynamics)
        self._device = policy.parameters.values.device
        self._rows_per_episode = min(env.max_episode_steps, 1024)

    def _empty(self, shape: tuple[int, ...], dtype: Any) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, np.dtype(dtype).name), device=self._device)

    def _for_kernel(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._for_kernel, value))
        if isinstance(value, np.ndarray):
            value = torch.as_tensor(value, device=self._device)
        if not isinstance(value, torch.Tensor):
            return value
        if config.ENABLE_CUDASIM:
            return value.numpy()
        if value.dtype == torch.uint64:  # which torch's array interface may not describe
            return cuda.as_cuda_array(value.view(torch.int64), sync=False).view(np.uint64)
        return cuda.as_cuda_array(value, sync=False)

    def arguments(self, schedule: np.ndarray, purpose: int) -> tuple[Any, ...]:
        episodes, rows = len(schedule), len(schedule) * self._rows_per_episode
        # Run-minor and episode-minor in memory, so that neighbouring threads read neighbouring words.
        parameters, layers, *rest = self.network(lambda tensor: tensor)
        network = (parameters.T.contiguous().T, layers, *rest)
        scratch = self._empty((int(row_length(layers)), episodes), np.float32).zero_().T
        cursor, places = self._empty((1,), np.int64).zero_(), self._empty((rows, 2), np.int32)
        log = (cursor, places, *self.step_arrays(rows, self._empty))
        task = (schedule, purpose, self.env.max_episode_steps)
        return task, network, self.space, self.books(episodes, self._empty), log, scratch

    def play(self, schedule: np.ndarray, purpose: int) -> Batch:
        blocks = -(-len(schedule) // _THREADS_PER_BLOCK)
        while True:
            arguments = self.arguments(schedule, purpose)
            # torch and Numba both use the default stream, which keeps their work in order.
            with cuda.gpus[self._device.index or 0]:
                self._kernel[blocks, _THREADS_PER_BLOCK](*self._for_kernel(arguments))
            books, (cursor, places, *logged) = arguments[3:5]
            if (steps := int(cursor)) <= len(places):
                break
            self._rows_per_episode *= 4

        episode, t = places[:steps].long().unbind(1)
        order = torch.empty_like(t)
        order[(books[0].cumsum(0) - books[0])[episode] + t] = torch.arange(steps, device=t.device)
        observations, actions, outputs, rewards = (field[order] for field in logged)
        return Batch(
            len(self.policy.parameters.values), observations, actions, outputs,
            self._empty((steps, 0), np.bool_), rewards,
            schedule[:, RUN].copy(), *(book.cpu().numpy() for book in books[:4]),
        )  # fmt: skip
