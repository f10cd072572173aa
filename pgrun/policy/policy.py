"""The policies of a population: network, parameters, observation normaliser and distribution."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pgrun.config.imports import locate
from pgrun.config.schema import Settings
from pgrun.envs.actions import Actions
from pgrun.estimator.user_objects import seeded_torch
from pgrun.kernels.randomness import POLICY_WEIGHTS, derived_seed
from pgrun.kernels.simd import LANES
from pgrun.kernels.threads import Threads
from pgrun.policy import distribution
from pgrun.policy.mlp import Mlp
from pgrun.policy.module import ModuleNetwork
from pgrun.policy.normaliser import RunningMoments, standardise
from pgrun.policy.parameters import Parameters
from pgrun.policy.steps_last import steps_last
from pgrun.rollout.batch import Batch
from pgrun.state import Composite, State, Stateful


@dataclasses.dataclass(frozen=True)
class Scores:
    log_probs: Tensor  # [steps]
    entropy: Tensor  # [steps]
    outputs: Tensor  # steps-last


class Policy(Composite):
    """A run's parameters are its network's, then a log standard deviation for each real action."""

    def __init__(
        self,
        runs: Sequence[Settings],
        observation_shape: tuple[int, ...],
        actions: Actions,
        device: torch.device,
        threads: Threads,
    ) -> None:
        shared, size = runs[0], math.prod(observation_shape)
        self.actions, self.observation_size = actions, size
        self.network: Mlp | ModuleNetwork
        if shared.net.target:
            with seeded_torch(shared.seed, POLICY_WEIGHTS):
                module = locate(shared.net)(observation_shape, actions.outputs, **shared.net.kwargs)
            self.network = ModuleNetwork(module, observation_shape, actions.outputs)
        else:
            sizes = [size, *shared.net.hidden, actions.outputs]
            self.network = Mlp(sizes, shared.net.activation, threads)

        end = self.network.size + actions.reals
        self.log_std_columns = slice(self.network.size, end)
        self.parameters = Parameters(
            np.array([self._initial(run) for run in runs]),
            np.concatenate([self.network.columns, np.arange(self.network.size, end)]),
            end + -end % LANES,
            device,
        )
        self.normalises = shared.normalize_observations
        self.normaliser = RunningMoments(len(runs), size if self.normalises else 0, device)

        parts: dict[str, Stateful] = {"network": self.parameters}
        if self.normalises:
            parts["normaliser"] = self.normaliser
        if isinstance(self.network, ModuleNetwork):
            parts["fixed"] = self.network
        self.parts = parts

    def _initial(self, run: Settings) -> np.ndarray:
        if isinstance(self.network, ModuleNetwork):
            weights = self.network.initial()
        else:
            seed = derived_seed(run.seed, POLICY_WEIGHTS)
            weights = self.network.initial(seed, run.init.output_scale)
            if run.init.bias is not None:
                weights[-self.actions.outputs :] = run.init.bias
        return np.concatenate([weights, np.full(self.actions.reals, math.log(run.init.std))])

    def as_seen(self, episodes: Batch) -> Batch:
        """The episodes with their observations as the network saw them."""
        if not self.normalises:
            return episodes
        shift, scale, runs = self.normaliser.shift, self.normaliser.scale, episodes.by_run
        finals = torch.from_numpy(episodes.final_observations)
        finals = standardise(finals, shift.cpu()[episodes.run], scale.cpu()[episodes.run])
        return episodes.with_observations(
            standardise(episodes.observations, runs.spread(shift), runs.spread(scale)),
            finals.numpy(),
        )

    def update_normaliser(self, raw: Batch) -> None:
        if self.normalises:
            self.normaliser.update(raw.observations, raw.by_run)

    def score(
        self, parameters: Tensor, episodes: Batch, just_acted: bool, trains_entropy: bool
    ) -> Scores:
        """Score the actions taken, differentiably in `parameters`.

        `just_acted` says that these parameters chose them, so the network's outputs are known.
        """
        runs, known = episodes.by_run, steps_last(episodes.outputs) if just_acted else None
        outputs = self.network(parameters, episodes.observations, runs, known)
        log_std = runs.spread(parameters[:, self.log_std_columns]) if self.actions.reals else None
        log_probs, entropy = distribution.score(
            self.actions, outputs, log_std, episodes.actions, episodes.allowed, trains_entropy
        )
        return Scores(log_probs, entropy, outputs)

    def changing_tensors(self) -> list[Tensor]:
        """All that training changes, as [runs, size] views."""
        moments = [self.normaliser.moments.flatten(1)] if self.normalises else []
        return [self.parameters.values, *moments]

    def state_of(self, tensors: list[Tensor]) -> State:
        """The state that the policy had when `tensors` were copied from `changing_tensors`."""
        state = self.state() | {"network/parameters": self.parameters.compact(tensors[0])}
        if self.normalises:
            state["normaliser/moments"] = tensors[1].view_as(self.normaliser.moments)
        return state

    def network_of(self, run: int) -> torch.nn.Module:
        """One run's network as an ordinary module on the CPU, from flat observations to outputs."""
        compact = self.parameters.compact(self.parameters.values[run : run + 1])[0]
        return self.network.as_module(compact[: len(self.network.columns)].cpu())
