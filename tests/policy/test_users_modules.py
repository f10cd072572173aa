"""torch modules as people write them."""

import pytest
import torch
from helpers import assert_same_run
from torch import nn

LINE = "experiment=plain env.max_episode_steps=9 net._target_=test_users_modules."


class Attending(nn.Module):
    def __init__(self, observation_shape, num_outputs):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 8), nn.Linear(8, num_outputs)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def forward(self, observations):
        return self.head(self.layer(self.embed(observations[..., None])).mean(1))


def test_the_natural_update_works_through_attention(train):
    (run,) = train(f"{LINE}Attending update=natural natural.cg_steps=2 updates=2")
    assert run.status == "finished" and 0 < run.update_log["train/kl"].max() <= 0.015


class Recurrent(nn.Module):
    memory_size = 4

    def __init__(self, observation_shape, num_outputs):
        super().__init__()
        self.gru, self.head = nn.GRU(observation_shape[0], 4), nn.Linear(4, num_outputs)

    def forward(self, observations, memory):
        assert torch.backends.cudnn.enabled, "threads that each flip a global flag can leave it off"
        memory = self.gru(observations[None], memory[None])[1][0]
        return self.head(memory), memory


def test_a_recurrent_layer_on_the_cpu_leaves_torchs_flags_alone(train):
    assert train(f"{LINE}Recurrent updates=1 device=cpu")[0].status == "finished"


class PartlyFrozen(nn.Module):
    def __init__(self, observation_shape, num_outputs):
        super().__init__()
        self.frozen = nn.Linear(observation_shape[0], 8).bfloat16().requires_grad_(False)
        self.head = nn.Linear(8, num_outputs)

    def forward(self, observations):
        return self.head(self.frozen(observations.bfloat16()).float())


@pytest.mark.filterwarnings("error::UserWarning")
def test_frozen_bfloat16_parameters_are_saved(train, command):
    train(f"{LINE}PartlyFrozen updates=1 output_dir=run")
    command("resume run updates=2 --trust")
    assert_same_run("run", train(f"{LINE}PartlyFrozen updates=2")[0].directory, budget_differs=True)
