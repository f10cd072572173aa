"""The convolutional policy, and how torch networks act and learn on many steps at once."""

import tracemalloc
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_same_run, gradient_of, learner_for, objective_of, settings_for
from torch import nn

import pgrun
from pgrun.envs.observations import Image
from pgrun.kernels.each import Layout
from pgrun.policy.conv import CompiledConv
from pgrun.policy.module_network import ModuleNetwork
from pgrun.policy.modules import Conv, channel_of_each_value, image_axes
from pgrun.policy.normaliser import Normaliser

SPOT = "env=gym env.id=test_images:Spot env.stateless=true"
pytestmark = pytest.mark.usefixtures("one_thread")


class Spot(gym.Env):
    """Pays for naming the side that a bright spot is on. It draws from NumPy's global generator."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, shape=(6, 6, 3), dtype="uint8", bright=255, length=3, gives=None):
        self.observation_space = gym.spaces.Box(0, 1 if dtype == "bool" else 255, shape, dtype)
        self.bright, self.length, self.gives = bright, length, gives or dtype

    def reset(self, seed=None, options=None):
        self.t = 0
        return self._picture(), {}

    def _picture(self):
        picture, self.side = (
            np.zeros(self.observation_space.shape, self.gives),
            np.random.randint(2),
        )
        picture[np.random.randint(len(picture)), -self.side] = self.bright
        return picture

    def step(self, action):
        reward, self.t = float(action == self.side), self.t + 1
        return self._picture(), reward, self.t == self.length, False, {}


class OnlyOneAtATime(Spot):
    """Its instances share a simulator."""

    def reset(self, seed=None, options=None):
        OnlyOneAtATime.clock = 0
        return super().reset()

    def step(self, action):
        OnlyOneAtATime.clock += 1
        observation, _, *rest = super().step(action)
        return observation, float(OnlyOneAtATime.clock), *rest


class Flat(nn.Sequential):
    def __init__(self, observation_shape, num_outputs):
        super().__init__(nn.Flatten(), nn.Linear(np.prod(observation_shape), num_outputs))


SHAPES = {
    (84, 84, 3): (0, 1), (3, 84, 84): (1, 2), (4, 84, 84): (1, 2), (4, 40, 50, 3): (1, 2),
    (4, 3, 40, 50): (2, 3), (210, 160, 3): (0, 1), (10, 10, 10): (0, 1), (19, 8, 8): (1, 2),
    (7, 7, 20): (0, 1), (37, 500): (0, 1), (2, 3, 1): (0, 1), (1, 200): (0, 1), (35, 35): (0, 1),
}  # fmt: skip


@pytest.mark.parametrize(("shape", "axes"), SHAPES.items())
def test_every_pixel_of_any_image_is_seen(shape, axes):
    assert tuple(image_axes(shape)[:2]) == axes
    network, image = (
        Conv(Image(shape), 0, 2, [8], "tanh", 1),
        torch.rand(1, *shape, requires_grad=True),
    )
    network(image)[0].sum().backward()
    assert image.grad.all() and network.dense[0].in_features <= 8192


def test_a_board_with_many_channels_can_say_where_they_are():
    network = learner_for(
        f"{SPOT} +env.kwargs.shape=[6,7,8] net=conv net.channel_axis=last"
    ).policy.network
    assert network.module(0)[1].image_shape == (6, 7, 8)


def test_a_saved_policy_keeps_its_scale_of_pixels(train):
    (run,) = train(
        f"{SPOT} net=conv net.hidden=[8] normalize_observations=false init.output_scale=1 updates=1"
    )
    same, as_floats = (
        pgrun.evaluate(run, c, episodes=30)[0]["returns"]
        for c in ({}, {"env.kwargs.dtype": "float32"})
    )
    assert same == as_floats


class Dividing(Flat):
    def __init__(self, observation_shape, num_outputs, in_place):
        super().__init__(observation_shape, num_outputs)
        self.divide = torch.Tensor.div_ if in_place else torch.Tensor.div

    def forward(self, images):
        return super().forward(self.divide(images, 255))


def test_a_module_may_change_its_input_in_place(train):
    line = f"{SPOT} updates=2 cores=1 net._target_=test_images.Dividing +net.in_place="
    assert_same_run(*(train(f"{line}{flag}")[0].directory for flag in ("true", "false")))


def test_the_order_of_channels_makes_no_difference():
    last, first = (Conv(Image(shape), 0, 2, [8], "relu", 1) for shape in [(40, 44, 3), (3, 40, 44)])
    first.load_state_dict(last.state_dict())
    images = torch.rand(2, 40, 44, 3)
    torch.testing.assert_close(last(images), first(images.permute(0, 3, 1, 2)))


def test_a_channels_pixels_share_their_statistics():
    images = (np.random.default_rng(0).random((300, 5, 4, 2)) * [10, 250]).astype(np.uint8)
    env = SimpleNamespace(image=Image((5, 4, 2)), observation_size=40)
    normaliser = Normaliser(1, 40, channel_of_each_value(env))
    normaliser.update(images.reshape(300, -1), Layout.of_runs(np.array([300])))
    np.testing.assert_allclose(normaliser.shift.reshape(20, 2), [images.mean((0, 1, 2))] * 20, 1e-5)
    np.testing.assert_allclose(
        1 / normaliser.scale.reshape(20, 2), [images.std((0, 1, 2))] * 20, 1e-5
    )


@pytest.mark.parametrize(
    ("more", "expected"),
    [("", "conv"), ("experiment=natural", "conv"), ("net.hidden=[64,64]", "medium"), ("+env.kwargs.shape=[6,6]", "medium")],
)  # fmt: skip
def test_the_general_recipes_convolve_images(train, more, expected):
    (run,) = train(f"{SPOT} {more} updates=1 episodes_per_update=2")
    chosen, typed = run.config["net"], settings_for(f"net={expected}").net
    assert (chosen["name"], chosen["hidden"], chosen["activation"]) == (
        expected,
        typed.hidden,
        typed.activation,
    )


def test_conv_refuses_flat_observations(refusal):
    assert "needs images" in refusal("net=conv")


@pytest.mark.parametrize(
    "kwargs", ["dtype:uint8,bright:3", "dtype:bool", "dtype:float32,bright:0.001"]
)
def test_the_general_recipe_learns_from_images_on_any_scale(train, kwargs):
    (run,) = train(
        f"{SPOT} +env.kwargs={{{kwargs}}} net=conv net.hidden=[32] gamma=0 updates=80 episodes_per_update=8 cores=1"
    )
    assert run.final_return > 2.7


def test_a_conv_policy_loads_and_exports(train, command):
    train(
        f"{SPOT} net=conv net.hidden=[32] gamma=0 updates=80 episodes_per_update=8 cores=1 output_dir=run"
    )
    command("export run --output policy.pt2 --greedy --trust")
    command("variance run --batches 10 --batch-size 2 --trust")
    env, policy, exported = (
        Spot(),
        pgrun.load("run", trust=True),
        torch.export.load("policy.pt2").module(),
    )
    for _ in range(6):
        picture = env.reset()[0]
        assert (
            policy.act(picture, greedy=True)
            == exported(torch.tensor(picture[None]).float()).item()
            == env.side
        )


LARGE = f"{SPOT} +env.kwargs={{shape:[40,40,3],length:70}} episodes_per_update=8"
NETS = ["net=conv net.hidden=[16]", "net._target_=test_images.Flat"]


@pytest.mark.parametrize("net", NETS)
def test_the_gradient_in_pieces_is_the_whole_one(net):
    learner = learner_for(
        f"{LARGE} {net} steps_per_update=1200".replace("episodes_per_update=8", "")
    )
    raw, network = learner.collect(), learner.policy.network
    learner.policy.normaliser.update(raw.observations, raw.layout)
    batch = learner.policy.as_seen(raw)
    assert raw.observations.dtype == np.uint8 and len(network._cut(batch.layout)) > 1
    objective = objective_of(learner, batch)
    whole = network.inner.vjp(
        np.asarray(batch.observations), batch.layout, objective.slopes(batch.outputs)
    )
    np.testing.assert_allclose(
        gradient_of(learner, batch), whole[:, network.columns], atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("net", NETS)
def test_learning_never_holds_all_the_images_as_floats(net):
    learner = learner_for(f"{LARGE} {net} episodes_per_update=64")
    raw = learner.collect()
    learner.policy.normaliser.update(raw.observations, raw.layout)
    gradient_of(learner, learner.policy.as_seen(raw))  # compiling takes memory too
    tracemalloc.start()
    gradient_of(learner, learner.policy.as_seen(raw))
    learner.policy.normaliser.update(raw.observations, raw.layout)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * raw.observations.nbytes


@pytest.mark.parametrize("batch", ["episodes_per_update=12", "steps_per_update=700"])
def test_a_conv_run_is_the_same_on_any_number_of_cores(train, batch):
    line = f"{LARGE} {NETS[0]} updates=2".replace("episodes_per_update=8", batch)
    (one,), (three,) = (train(f"{line} cores={cores}") for cores in (1, 3))
    assert_same_run(one.directory, three.directory)


def test_a_torch_critic_on_large_images_is_the_same_on_any_number_of_cores(train):
    line = f"{LARGE} {NETS[1]} net.compiled=false updates=1".replace("update=8", "update=32")
    one, two = (train(f"{line} cores={cores}")[0] for cores in (1, 2))
    assert two.status == "finished", two.error
    assert_same_run(one.directory, two.directory)


def test_episodes_played_together_are_those_played_alone():
    together, alone = (
        learner_for(f"{SPOT} net=conv env.stateless={word} episodes_per_update=8")
        for word in ("true", "false")
    )
    calls, player = [], together.rollout._player
    layout_of = player._layout
    player._layout = lambda episodes: calls.append(episodes) or layout_of(episodes)
    np.testing.assert_equal(together.collect().observations, alone.collect().observations)
    assert calls == [4] * 2 * 3  # two groups of four episodes, of three steps


def test_instances_that_disturb_each_other_are_found_out(train):
    (run,) = train("env=gym env.id=test_images:OnlyOneAtATime env.stateless=true updates=1")
    assert "while another instance was in use" in run.error


def test_pixels_keep_their_values_when_the_space_understates_them():
    line = f"{SPOT} +env.kwargs={{gives:float32,bright:0.25}} net=conv"
    assert learner_for(line).collect().observations.max() == 0.25


@pytest.mark.parametrize(
    ("image", "others", "hidden", "activation", "scale"),
    [
        (Image((7, 7, 3)), 0, [512], "relu", None),
        (Image((2, 13, 17), start=3), 5, [21, 9], "tanh", 1 / 255),
    ],
)
def test_a_small_conv_acts_as_torch_would(image, others, hidden, activation, scale):
    size, module = (
        int(np.prod(image.shape)) + others,
        Conv(image, others, 4, hidden, activation, scale),
    )
    for parameter in module.dense[1].parameters():
        torch.nn.init.normal_(parameter)
    inputs = np.random.default_rng(0).normal(0, 1 / (scale or 1), (5, size)).astype(np.float32)
    ours, torchs = (
        kind(module, (size,), 4, np.array([0.5]), "cpu", False).frozen()(
            inputs, Layout.of_steps(5), inputs[:, :0]
        )
        for kind in (CompiledConv, ModuleNetwork)
    )
    np.testing.assert_allclose(np.hstack(ours), np.hstack(torchs), atol=1e-4)
