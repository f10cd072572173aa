"""The policies of a population: an observation normaliser and a network for each run."""

import math
from collections.abc import Sequence

import numpy as np

from pgrun.config.imports import instantiate
from pgrun.config.schema import Settings
from pgrun.envs.actions import Actions
from pgrun.errors import UsageError
from pgrun.kernels.each import Layout
from pgrun.kernels.randomness import POLICY_WEIGHTS, derived_seed
from pgrun.kernels.threads import Threads
from pgrun.policy.compiled_policy import MOST_AT_ONCE, CompiledPolicy
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.network import Architecture, Forward, Network
from pgrun.policy.normaliser import Normaliser
from pgrun.rollout.batch import Batch
from pgrun.state import State, under, within
from pgrun.system.generators import globals_preserved, seed_plugin

_CHECKED_STEPS = 64


class Backend:
    """Makes the built-in networks: compiled where that is allowed, and otherwise in torch."""

    def __init__(self, settings: Settings, device: str = "cpu", threads: int = 1) -> None:
        self.device, self.threads = device, Threads(threads)
        self._is_compiled = settings.net.compiled and device == "cpu"

    def mlp(self, architecture: Architecture, initial: np.ndarray, constants: int = 0) -> Network:
        if self._is_compiled:
            return CompiledMlp(architecture, initial, constants, self.threads)
        from pgrun.policy.torch_mlp import TorchMlp

        return TorchMlp(architecture, initial, constants, self.device)


class Policy:
    def __init__(
        self,
        runs: Sequence[Settings],
        observation_shape: tuple[int, ...],
        actions: Actions,
        backend: Backend,
    ) -> None:
        shared, size = runs[0], math.prod(observation_shape)
        self.actions, self._users_class = actions, shared.net.target
        self._tolerance = 1e-3 if backend.device == "cpu" else 1e-2  # a GPU may round to 10 bits
        self.normaliser = Normaliser(len(runs), size * shared.normalize_observations)
        self.network: Network
        if shared.net.target:
            from pgrun.policy.torch_network import UserNetwork

            with globals_preserved():
                seed_plugin(shared.seed, POLICY_WEIGHTS)
                module = instantiate(shared.net, observation_shape, actions.outputs)
                self.network = UserNetwork(
                    module,
                    observation_shape,
                    actions.outputs,
                    self._log_std(shared),
                    backend.device,
                )
        else:
            shape = Architecture([size, *shared.net.hidden, actions.outputs], shared.net.activation)
            initial = np.array([self._initial(run, shape) for run in runs])
            self.network = backend.mlp(shape, initial, actions.reals)

    def _log_std(self, run: Settings) -> np.ndarray:
        return np.full(self.actions.reals, math.log(run.init.std))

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
        mlp, room = (
            network.for_thread(thread),
            np.empty((MOST_AT_ONCE, normaliser.size), np.float32),
        )
        return CompiledPolicy(mlp, network.parameters, normaliser.shift, normaliser.scale, room)

    def frozen(self) -> Forward:
        """From raw observations to outputs, until the policy next changes."""
        forward = self.network.frozen()
        return lambda observations, layout: forward(self.normaliser(observations, layout), layout)

    def as_seen(self, batch: Batch) -> Batch:
        """The batch with its observations as the network saw them."""
        if not self.normaliser.size:
            return batch
        return batch._replace(
            observations=self.normaliser(batch.observations, batch.layout),
            final_observations=self.normaliser(
                batch.final_observations, Layout.of_runs(batch.counts)
            ),
        )

    def check_acted(self, batch: Batch) -> None:
        """Refuse a user's network if learning would not score the distribution that acted."""
        if not self._users_class:
            return
        seen, acted = batch.observations[:_CHECKED_STEPS], batch.outputs[:_CHECKED_STEPS]
        scored = self.network.forward(seen, Layout.of_runs(np.array([len(seen)])))
        if (gap := abs(scored - acted).max()) > self._tolerance * (1 + abs(acted).max()):
            raise UsageError(
                f"{self._users_class} gave other outputs for learning than when it acted, by {gap:.2g}. "
                "Each output must depend only on its own observation: no memory, noise or batch statistics."
            )

    def state(self) -> State:
        return self.network.state() | under("normaliser", self.normaliser.state())

    def load_state(self, state: State) -> None:
        self.network.load_state(state)
        self.normaliser.load_state(within("normaliser", state))
