"""A saved policy as an ordinary torch module: what `pgrun.load` returns and `pgrun export` writes."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pgrun.analysis.saved import Saved, open_only_run, restore
from pgrun.config.schema import to_dict
from pgrun.envs.action_spaces import ActionAdapter, flat_mask
from pgrun.envs.actions import LOW
from pgrun.envs.catalogue import inspect_env
from pgrun.envs.observations import observation_flattener
from pgrun.kernels.threads import Threads
from pgrun.policy.distribution import FORBIDDEN
from pgrun.policy.normaliser import standardise
from pgrun.system.processes import torch_as_pgrun_needs


class TrainedPolicy(nn.Module):
    """Observation normaliser, network, sampling and the mapping to the environment's bounds.

    `env` holds the settings of the environment that it expects, wrappers included.
    """

    log_std: Tensor
    mapping: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, saved: Saved) -> None:
        super().__init__()
        facts = inspect_env(saved.run.settings.env)
        with torch_as_pgrun_needs():
            policy = restore([saved], facts, Threads())
            self.network = policy.network_of(0)
        self.env: dict[str, Any] = to_dict(saved.run.settings)["env"]
        self.observation_space, self.action_space = facts.observation_space, facts.action_space
        self.observation_shape, self.actions = facts.observation_shape, facts.actions
        self._options: list[int] = facts.actions.options.tolist()
        self._adapter = ActionAdapter(facts.action_space)
        self._normalises = policy.normalises
        buffers = {
            "log_std": policy.parameters.values[0, policy.log_std_columns],
            "mapping": torch.tensor(facts.actions.mapping, dtype=torch.float32),
            "shift": policy.normaliser.shift[0],
            "scale": policy.normaliser.scale[0],
        }
        for name, tensor in buffers.items():  # torch.export wants whole, non-empty tensors
            self.register_buffer(name, tensor.clone() if tensor.numel() else None)
        self.eval()

    def forward(
        self, observations: Tensor, greedy: bool = False, action_mask: Tensor | None = None
    ) -> Tensor:
        """A batch of observations to flat actions [batch, size]: the choices, then the reals."""
        inputs = observations.flatten(1)
        outputs = self.network(
            standardise(inputs, self.shift, self.scale) if self._normalises else inputs
        )
        draws, start = [], 0
        for options in self._options:
            logits = outputs[:, start : start + options]
            if not greedy:  # the largest of logits plus Gumbel noise is a draw from their softmax
                logits = logits - (-torch.rand_like(logits).clamp(1e-30, 1 - 1e-7).log()).log()
            if action_mask is not None:
                logits = logits.where(action_mask[:, start : start + options], FORBIDDEN)
            draws.append(logits.argmax(1, keepdim=True).to(outputs.dtype))
            start += options
        if self.actions.reals:
            means = outputs[:, start:]
            draws.append(means if greedy else means + self.log_std.exp() * torch.randn_like(means))
        centre, scale, low, high = self.mapping
        return (centre + scale * torch.cat(draws, dim=1)).maximum(low).minimum(high)

    @torch.no_grad()
    def act(self, observation: Any, greedy: bool = False, action_mask: Any = None) -> Any:
        """Takes and returns what the Gymnasium environment does. Draws from torch's generator."""
        flat = np.array(observation_flattener(self.observation_space)(observation), np.float32)
        mask = None
        if action_mask is not None:
            self.actions.check_mask(flags := flat_mask(action_mask))
            mask = torch.as_tensor(flags[None], device=self.mapping.device)
        action = self(torch.from_numpy(flat[None]).to(self.mapping), greedy, mask)[0].cpu().numpy()
        # Clipped again, since a float64 bound may lie between two float32 values.
        return self._adapter.unflatten(action.astype(np.float64).clip(*self.actions.mapping[LOW:]))


def load_policy(directory: str | os.PathLike[str], which: str, trust: bool) -> TrainedPolicy:
    return TrainedPolicy(open_only_run(directory, which, trust))
