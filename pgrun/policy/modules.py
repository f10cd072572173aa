"""Make the torch module that a run's settings name, from its seed."""

import numpy as np
import torch
from torch import nn

from pgrun.config.schema import Settings
from pgrun.envs.catalogue import EnvFacts
from pgrun.kernels.randomness import POLICY_WEIGHTS
from pgrun.plugins.generators import seed_plugin
from pgrun.plugins.imports import instantiate
from pgrun.policy.conv import Conv
from pgrun.policy.gru import Gru


def make_module(settings: Settings, env: EnvFacts) -> nn.Module:
    net, outputs = settings.net, env.actions.outputs
    seed_plugin(settings.seed, POLICY_WEIGHTS)
    if net.target:
        return instantiate(net, env.observation_shape, outputs)
    module: Gru | Conv
    if net.name == "gru":
        module = Gru(env.observation_size, outputs, net.hidden, net.activation)
    else:
        raw_scale = 1 / 255 if env.observation_dtype == np.uint8 else 1
        scale = None if settings.normalize_observations else raw_scale
        module = Conv(
            env.observation_shape, outputs, net.hidden, net.activation, scale, net.channel_axis
        )
    with torch.no_grad():
        for parameter in module.head.parameters():
            parameter.mul_(settings.init.output_scale)
        if settings.init.bias is not None:
            module.head.bias.copy_(torch.tensor(settings.init.bias))
    return module
