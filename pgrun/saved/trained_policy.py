"""A saved policy as an ordinary torch module: what `pgrun.load` returns and `pgrun export` writes."""

import dataclasses
import os
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from pgrun.config.schema import BaselineSettings, Plugin, Settings, to_dict
from pgrun.envs.actions import ActionAdapter, flat_mask, mask_in, mask_names
from pgrun.envs.catalogue import facts_from_spaces, inspect_env
from pgrun.envs.instance import Instance
from pgrun.envs.observations import observation_flattener
from pgrun.envs.saved_spaces import saved_spaces
from pgrun.messages import UsageError
from pgrun.plugins.generators import globals_preserved, repeatable_numerics
from pgrun.plugins.imports import check_trust, guarded_path
from pgrun.policy.normaliser import CLIP
from pgrun.policy.torch_distribution import Distribution
from pgrun.saved.restore import only_run, restore
from pgrun.store.checkpoint import Checkpoint, read_checkpoint


class TrainedPolicy(nn.Module):
    """Observation normaliser, network, sampling and the mapping to the environment's bounds.

    `env` holds the settings of the environment that it expects, wrappers included. If `memory_size` is
    not 0, `forward` and `act` also take a memory, None at an episode's start, and return the next.
    """

    log_std: Tensor
    mapping: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, saved: Checkpoint, trust: bool) -> None:
        super().__init__()
        settings, spaces = saved.settings, saved_spaces(saved.spaces)
        needed = _for_acting(settings, keeps_env=not spaces)
        check_trust(needed, saved.path, trust)
        facts = facts_from_spaces(spaces, settings.env) if spaces else inspect_env(settings.env)
        with repeatable_numerics():
            policy = restore(dataclasses.replace(saved, settings=needed), facts)
            self.network = policy.network.module(0)
        self.env: dict[str, Any] = to_dict(settings.env)
        self._task = (
            _for_acting(settings, keeps_env=True),
            saved.path,
            trust,
            saved.environment_state,
        )
        self.observation_space, self.action_space = facts.observation_space, facts.action_space
        self.observation_shape, self.actions = facts.observation_shape, policy.actions
        self._adapter = ActionAdapter(facts.action_space)
        self.memory_size = policy.network.feature_size * policy.network.has_memory
        self._normalises = bool(policy.normaliser.size)
        (parameters,) = policy.state()["network/parameters"]
        buffers = {
            "log_std": parameters[len(parameters) - self.actions.continuous :],
            "mapping": np.array(
                [self.actions.mapping[name] for name in ("centre", "scale", "low", "high")]
            ),
            "shift": policy.normaliser.shift[0],
            "scale": policy.normaliser.scale[0],
        }
        for name, values in buffers.items():  # torch.export wants whole, non-empty tensors
            self.register_buffer(
                name, torch.tensor(values, dtype=torch.float32) if values.size else None
            )
        self.eval()

    def forward(
        self,
        observations: Tensor,
        greedy: bool = False,
        action_mask: Tensor | None = None,
        memory: Tensor | None = None,
    ) -> Any:
        """A batch of observations to flat actions [batch, size]: discrete ones, then continuous."""
        if action_mask is None and self.env["action_mask"]:
            raise UsageError(
                "This policy was trained with an action mask. Pass it as action_mask=."
            )
        inputs = observations.flatten(1)
        if self._normalises:
            inputs = ((inputs - self.shift) * self.scale).clamp(-CLIP, CLIP)
        if self.memory_size:
            start = inputs.new_zeros(inputs.shape[0], self.memory_size)
            outputs, memory = self.network(inputs, start if memory is None else memory)
        elif isinstance(outputs := self.network(inputs), tuple):
            outputs = outputs[0]  # the rest is for the critic
        if self.actions.continuous:
            outputs = torch.cat([outputs, self.log_std.expand(outputs.shape[0], -1)], dim=1)
        draws = Distribution(self.actions, outputs, action_mask).sample(greedy)
        centre, scale, low, high = self.mapping
        actions = (centre + scale * draws).maximum(low).minimum(high)
        return (actions, memory) if self.memory_size else actions

    @torch.no_grad()
    def act(
        self,
        observation: Any,
        greedy: bool = False,
        action_mask: Any = None,
        memory: Tensor | None = None,
    ) -> Any:
        """Takes and returns what the Gymnasium environment does. Draws from torch's generator."""
        flat = np.array(
            observation_flattener(self.observation_space, self.env["as_index"])(observation),
            np.float32,
        )
        mask = None
        if action_mask is None and self.env["action_mask"]:
            action_mask = mask_in(mask_names(self.env["action_mask"])[0], observation)
        if action_mask is not None:
            self.actions.check_mask(flags := flat_mask(self.action_space, action_mask))
            mask = torch.as_tensor(flags[None], device=self.mapping.device)
        result = self(torch.from_numpy(flat[None]).to(self.mapping), greedy, mask, memory)
        actions, memory = result if self.memory_size else (result, None)
        # Clipped again, since a float64 bound may lie between two float32 values.
        bounds = self.actions.mapping
        clipped = actions[0].cpu().numpy().astype(float).clip(bounds["low"], bounds["high"])
        action = self._adapter.unflatten(clipped)
        return (action, memory) if self.memory_size else action

    def make_env(self, **options: Any) -> gym.Env[Any, Any]:
        """The trained task, with its limit, and its wrappers in the state that this policy knew."""
        settings, path, trust, state = self._task
        check_trust(settings, path, trust)
        with guarded_path(), globals_preserved():
            env = Instance(settings, inspect_env(settings.env), state, **options).env
        limit = settings.env.max_episode_steps
        return gym.wrappers.TimeLimit(env, limit) if limit else env


def load_policy(directory: str | os.PathLike[str], which: str, trust: bool) -> TrainedPolicy:
    return TrainedPolicy(read_checkpoint(only_run(directory)).choose(which), trust)


def _for_acting(settings: Settings, keeps_env: bool) -> Settings:
    """Without the user's code that only training calls."""
    env = settings.env if keeps_env else replace(settings.env, id="", kwargs={}, wrappers=[])
    return replace(settings, env=env, baseline=BaselineSettings(), loss=Plugin(), weights=Plugin())
