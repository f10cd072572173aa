"""The policies of a population: an observation normaliser and a network for each run."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pgrun.config.schema import Settings
from pgrun.envs.catalogue import EnvFacts
from pgrun.kernels.each import Layout
from pgrun.kernels.randomness import POLICY_WEIGHTS, derived_seed
from pgrun.kernels.threads import Threads
from pgrun.messages import UsageError
from pgrun.plugins.generators import globals_preserved
from pgrun.policy.chunks import LARGE_OBSERVATION, Deferred, InChunks
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.mlp_kernels import MOST_AT_ONCE, CompiledPolicy
from pgrun.policy.network import TABLE, Act, Architecture, Network
from pgrun.policy.normaliser import Normaliser
from pgrun.rollout.batch import Batch
from pgrun.state import State, under, within

_GPU_CHUNK_SCALE = 8
# Multiply-adds for each step, from which a GPU is expected to gain.
GPU_STEP_COST = 1_000_000


class Backend:
    """Makes the built-in networks: compiled where that is allowed, and otherwise in torch."""

    def __init__(self, settings: Settings, device: str = "cpu", threads: int = 1) -> None:
        self.device, self.threads = device, Threads(threads)
        self._may_compile = settings.net.compiled
        self.is_compiled = settings.net.compiled and device == "cpu"

    def mlp(self, architecture: Architecture, initial: np.ndarray, constants: int = 0) -> Network:
        if self.is_compiled:
            return CompiledMlp(architecture, initial, constants, self.threads)
        from pgrun.policy.torch_network import TorchMlp

        return TorchMlp(architecture, initial, constants, self.device)

    def critic(self, architecture: Architecture, initial: np.ndarray) -> Network:
        """A small one stays on the CPU, where its many steps need no copies."""
        if self._may_compile and initial.shape[1] < GPU_STEP_COST:
            return CompiledMlp(architecture, initial, 0, self.threads)
        return self.mlp(architecture, initial)

    def in_chunks(self, network: Network, input_size: int) -> Network:
        if self.device != "cpu":
            return InChunks(network, input_size, Threads(), _GPU_CHUNK_SCALE)
        shares_itself = isinstance(network, CompiledMlp)
        return InChunks(network, input_size, Threads() if shares_itself else self.threads)


_CHECKED_STEPS = 64


class Policy:
    def __init__(self, runs: Sequence[Settings], env: EnvFacts, backend: Backend) -> None:
        shared, size = runs[0], env.observation_size
        self.observation_size, self.device = size, backend.device
        self.actions = copy.deepcopy(env.actions)  # a saved policy brings its own mapping
        self._users_class = shared.net.target
        self._tolerance = 1e-3 if backend.device == "cpu" else 1e-2  # a GPU may round to 10 bits
        # How a batch holds observations, and whether they become float32 only a chunk at a time.
        self.stored_dtype = env.observation_dtype if shared.net.is_module else np.dtype(np.float32)
        self.defers = shared.net.is_module and size > LARGE_OBSERVATION
        self.states, channels = env.states, None
        self._head_inputs = [env.states or size, *shared.net.hidden][-1]
        if shared.net.name == "conv":
            from pgrun.policy.modules import channel_of_each_value  # which needs torch

            channels = channel_of_each_value(env, shared.net.channel_axis)
        self.normaliser = Normaliser(len(runs), size * shared.normalize_observations, channels)
        self.network: Network
        if shared.net.is_module:
            whole = self._module_network(shared, env, backend.is_compiled)
            self.network = backend.in_chunks(whole, size)
        else:
            sizes = [env.states or size, *shared.net.hidden, env.actions.outputs]
            mlp = Architecture(sizes, TABLE if env.states else shared.net.activation)
            initial = np.array([self._initial(run, mlp) for run in runs])
            self.network = backend.mlp(mlp, initial, env.actions.continuous)
        if shared.learns_action_scale and self.actions.continuous:
            middles = self.actions.measure_from_zero()
            self.network.parameters[:, self.places_of_means()[:, -1]] += middles

    def places_of_log_std(self) -> np.ndarray:
        """[dimensions], among the parameters."""
        return self.network.columns[-self.actions.continuous :]

    def places_of_means(self) -> np.ndarray:
        """[dimensions, inputs + 1]: a built-in network's last weights and bias, for each mean."""
        outputs, head = self.actions.outputs, self.network.columns[: -self.actions.continuous]
        weights = head[-outputs * (self._head_inputs + 1) : -outputs].reshape(outputs, -1)
        return np.column_stack([weights, head[-outputs:]])[self.actions.logits :]

    def _module_network(self, run: Settings, env: EnvFacts, is_compiled: bool) -> Network:
        # These need torch.
        from pgrun.policy.conv import CompiledConv
        from pgrun.policy.gru import LARGEST_COMPILED_MEMORY, CompiledGru
        from pgrun.policy.module_network import ModuleNetwork
        from pgrun.policy.modules import make_module

        shape, outputs, is_users = env.observation_shape, env.actions.outputs, bool(run.net.target)
        is_small_gru = run.net.name == "gru" and run.net.hidden[-1] <= LARGEST_COMPILED_MEMORY
        is_small_conv = run.net.name == "conv" and not self.defers
        kind = CompiledGru if is_small_gru else CompiledConv if is_small_conv else ModuleNetwork
        kind = kind if is_compiled else ModuleNetwork
        with globals_preserved():
            module = make_module(run, env)
            return kind(module, shape, outputs, self._log_std(run), self.device, is_users)

    def _log_std(self, run: Settings) -> np.ndarray:
        return np.full(self.actions.continuous, math.log(run.init.std))

    def _initial(self, run: Settings, architecture: Architecture) -> np.ndarray:
        weights = architecture.initial(
            derived_seed(run.seed, POLICY_WEIGHTS), run.init.output_scale
        )
        if run.init.bias is not None:
            weights[-self.actions.outputs :] = run.init.bias
        return np.concatenate([weights, self._log_std(run)])

    def compiled(self, thread: int = 0) -> CompiledPolicy:
        """It shares this policy's arrays, so it follows every update."""
        network, normaliser = self.network, self.normaliser
        assert isinstance(network, CompiledMlp)
        mlp = network.for_thread(thread)
        room = np.empty((MOST_AT_ONCE, normaliser.size), np.float32)
        return CompiledPolicy(mlp, network.parameters, normaliser.shift, normaliser.scale, room)

    def frozen(self) -> Act:
        """It takes raw observations, and holds until the policy next changes."""
        act = self.network.frozen()
        return lambda seen, layout, features: act(self.normaliser(seen, layout), layout, features)

    def as_seen(self, batch: Batch) -> Batch:
        """The batch with its observations as the network saw them."""
        if not (self.normaliser.size or self.defers) and batch.observations.dtype == np.float32:
            return batch

        def inputs(observations: np.ndarray, layout: Layout) -> np.ndarray:
            return self.normaliser(observations.astype(np.float32, copy=False), layout)

        seen: Any
        if self.defers:
            seen = Deferred(
                lambda rows: inputs(batch.observations[rows], Layout.of_steps(len(rows))),
                np.arange(len(batch.rewards)),
            )
        else:
            seen = inputs(batch.observations, batch.layout)
        finals = inputs(batch.final_observations, Layout.of_runs(batch.counts))
        return batch._replace(observations=seen, final_observations=finals)

    def check_acted(self, batch: Batch) -> None:
        """Refuse a user's network if learning would not score the distribution that acted."""
        if not self._users_class:
            return
        lengths = np.diff(batch.lengths.cumsum().clip(max=_CHECKED_STEPS), prepend=0)
        start = Layout.of_episodes(lengths)
        scored = self.network.forward(batch.observations[:_CHECKED_STEPS], start)
        acted = batch.outputs[:_CHECKED_STEPS]
        if (gap := abs(scored - acted).max()) > self._tolerance * (1 + abs(acted).max()):
            raise UsageError(
                f"{self._users_class} gave different outputs in the update and the rollout, by {gap:.2g}. "
                "Each output must depend only on its own observation: no noise, no batch statistics, "
                "and no memory but what a memory_size declares."
            )

    def state(self) -> State:
        return self.network.state() | under("normaliser", self.normaliser.state())

    def load_state(self, state: State) -> None:
        self.network.load_state(state)
        self.normaliser.load_state(within("normaliser", state))
