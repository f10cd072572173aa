"""Every hand-written derivative and kernel, against torch or NumPy."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from pgrun.envs.actions import ActionAdapter
from pgrun.estimator.returns import reward_to_go
from pgrun.kernels.each import Layout, PerEpisode, PerRun, PerStep, each_episode, each_run
from pgrun.kernels.link import kernel
from pgrun.kernels.matmul import one_row
from pgrun.kernels.simd import IDENTITY, Product, matrix, tiles
from pgrun.kernels.threads import Threads
from pgrun.policy.distribution import score
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.network import Architecture
from pgrun.policy.normaliser import Normaliser
from pgrun.policy.torch_distribution import Distribution
from pgrun.policy.torch_network import TorchMlp
from pgrun.updates.optimisers import Optimiser, norms

lengths = st.lists(st.integers(0, 300), min_size=1, max_size=5).filter(any).map(np.array)
close = torch.testing.assert_close
compiled_score = kernel(score)


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def network_for(sizes, activation="relu", runs=1, constants=0, threads=1):
    """threads=None gives the torch one."""
    shape = Architecture(sizes, activation)
    initial = np.array([[*shape.initial(run), *random(constants, seed=run)] for run in range(runs)])
    if threads is None:
        return TorchMlp(shape, initial, constants, "cpu")
    return CompiledMlp(shape, initial, constants, Threads(threads))


@given(
    st.lists(st.integers(1, 90) | st.just(256), min_size=2, max_size=6),
    st.sampled_from(["relu", "tanh"]),
    lengths | st.just(np.array([4500, 0, 3])),
    st.sampled_from([0, 2, 17]),
)
def test_both_networks_match_torch_layers(sizes, activation, steps, constants):
    inputs, slopes = (
        random(steps.sum(), sizes[0]),
        random(steps.sum(), sizes[-1] + constants, seed=1),
    )
    for threads in (1, None):
        network = network_for(sizes, activation, len(steps), constants, threads)
        outputs = network.forward(inputs, Layout.of_runs(steps))
        gradient = network.vjp(inputs, Layout.of_runs(steps), slopes)
        for run, own in enumerate(map(slice, steps.cumsum() - steps, steps.cumsum())):
            layers = network.module(run).double()
            free = torch.tensor(random(constants, seed=run)).double().requires_grad_()
            expected = layers(torch.tensor(inputs[own]).double())
            expected = torch.cat([expected, free.expand(len(expected), -1)], dim=1)
            total = (expected * torch.tensor(slopes[own])).sum()
            parts = torch.autograd.grad(total, [*layers.parameters(), free])
            wanted = torch.cat([part.flatten() for part in parts])
            close(torch.tensor(outputs[own]).double(), expected, atol=1e-5, rtol=1e-5)
            # By norm: a ReLU within rounding of its kink may fall on either side.
            error = torch.tensor(gradient[run, network.columns]) - wanted
            assert error.norm() <= 2e-3 * wanted.norm()
        direction = np.zeros_like(gradient)
        direction[:, network.columns] = random(len(steps), len(network.columns), seed=2)
        changes = (at := network.linearised(inputs, Layout.of_runs(steps))).jvp(direction)
        assert np.array_equal(at.vjp(slopes), gradient), "kept values are the same values"
        # uᵀ(Jv) = (Jᵀu)ᵀv, with Jᵀu checked above.
        forwards, backwards = changes.astype(float) * slopes, gradient.astype(float) * direction
        assert abs(forwards.sum() - backwards.sum()) <= 1e-5 * abs(forwards).sum()
        assert not np.delete(gradient, network.columns, axis=1).any(), "padding moved"


def test_threads_and_neighbours_change_no_bit():
    inputs, slopes, gradients = random(9050, 4), random(9050, 2, seed=1), []
    for threads, steps in ((1, [9000]), (3, [9000]), (3, [9000, 50])):
        network, rows = network_for([4, 64, 64, 2], "tanh", len(steps), 0, threads), sum(steps)
        gradients.append(network.vjp(inputs[:rows], Layout.of_runs(np.array(steps)), slopes[:rows]))
    assert len({gradient[0].tobytes() for gradient in gradients}) == 1


def test_tanh_is_accurate_to_float32():
    inputs = np.linspace(-30, 30, 100_001, dtype=np.float32)[:, None]
    network = network_for([1, 1, 1], "tanh")
    network.load_state({"network/parameters": np.array([[1.0, 0, 1, 0]])})
    outputs = network.forward(inputs, Layout.of_runs(np.array([len(inputs)])))
    np.testing.assert_allclose(outputs, np.tanh(inputs.astype(float)), atol=5e-7, rtol=0)


def test_initial_weights_follow_torch_linear():
    layers = network_for([4, 400, 50]).module(0)
    for layer, bound in ((layers[0], 0.5), (layers[2], 0.05)):
        assert 0.98 * bound < layer.weight.abs().max() <= bound
        assert 0.8 * bound < layer.bias.abs().max() <= bound
        assert layer.weight.std().item() == pytest.approx(bound / 3**0.5, rel=0.05)


@given(
    st.lists(st.integers(1, 6).map(spaces.Discrete) | st.just(spaces.Box(-1, 1, (2,))), min_size=1, max_size=4),
    st.booleans(),
    st.sampled_from([(1.0, 0.0), (0.0, 1.0), (-2.5, 0.3)]),
    st.integers(0, 1000),
)  # fmt: skip
def test_scores_and_entropy_slopes_match_autograd(parts, is_masked, factors, seed):
    space, rng = ActionAdapter(spaces.Tuple(parts)).actions, np.random.default_rng(seed)
    outputs = random(space.outputs + space.continuous, seed=seed) * 1.5
    taken = rng.integers(space.options)
    action = np.r_[taken, rng.normal(size=space.continuous)].astype(np.float32)
    allowed = rng.random(space.logits) < (0.5 if is_masked else 1)
    allowed[space.options.cumsum() - space.options + taken] = True

    slopes, mask = np.empty_like(outputs), allowed if is_masked else allowed[:0]
    results = compiled_score(space.options, outputs, mask, action, *factors, slopes)

    leaf = torch.tensor(outputs[None], dtype=torch.float64, requires_grad=True)
    ours = Distribution(space, leaf, torch.tensor(allowed[None]) if is_masked else None)
    log_prob, entropy = ours.log_prob(torch.tensor(action[None]))[0], ours.entropy()[0]
    (expected,) = torch.autograd.grad(factors[0] * log_prob + factors[1] * entropy, leaf)
    np.testing.assert_allclose(slopes, expected[0], rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(results, [log_prob.item(), entropy.item()], rtol=1e-5, atol=1e-5)

    # The reference itself, against torch's own distributions.
    logits, means, log_std = leaf[0].split([space.logits, space.continuous, space.continuous])
    choices = (
        logits.masked_fill(torch.tensor(~allowed), -torch.inf).split(space.options.tolist())
        if space.logits
        else []
    )
    theirs = [torch.distributions.Categorical(logits=part) for part in choices]
    theirs += map(torch.distributions.Normal, means, log_std.exp())
    close(log_prob, sum(d.log_prob(a) for d, a in zip(theirs, torch.tensor(action), strict=True)))
    close(entropy, sum(d.entropy() for d in theirs))


class Parts(NamedTuple):
    shared: int
    by_step: PerStep


def _sum_of_parts(parts: Parts, by_episode: PerEpisode, by_run: PerRun[int], result: PerStep):
    for step in range(len(result)):
        result[step] = (
            parts.shared + np.sum(parts.by_step) + np.sum(np.asarray(by_episode)) + by_run
        )


def test_a_function_sees_only_its_own_run_or_episode():
    layout = Layout(lengths=np.array([2, 1, 1]), counts=np.array([2, 0, 1]))
    arguments = Parts(1, np.array([10, 20, 30, 40])), np.array([100, 200, 300]), np.array([0, 5, 7])
    assert each_run(_sum_of_parts)(layout, *arguments, np.zeros(4)).tolist() == [361] * 3 + [348]
    assert each_episode(_sum_of_parts)(layout, *arguments, np.zeros(4)).tolist() == [
        131,
        131,
        231,
        348,
    ]


@given(lengths, st.floats(0, 1))
def test_reward_to_go_is_the_discounted_sum(steps, gamma):
    rewards, layout = random(steps.sum()), Layout.of_runs(steps)
    expected = [
        episode[t:] @ gamma ** np.arange(len(episode) - t)
        for episode in np.split(rewards, layout.first_steps[1:])
        for t in range(len(episode))
    ]
    returns = reward_to_go(layout, rewards, np.full(len(steps), gamma))
    np.testing.assert_allclose(returns, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("kind", "theirs"), [("adam", torch.optim.Adam), ("sgd", torch.optim.SGD)])
def test_optimisers_match_torch_run_by_run(kind, theirs):
    rates, network = np.array([1e-3, 0.1, 0.02]), network_for([31, 1], runs=3, threads=None)
    alone = [torch.tensor(row, requires_grad=True) for row in network.parameters]
    optimiser = Optimiser(kind, network)
    references = [theirs([p], lr=r, maximize=True) for p, r in zip(alone, rates, strict=True)]
    for step in range(60):
        gradient = random(3, 32, seed=step) * np.logspace(-9, 3, 32, dtype=np.float32)
        moving = np.array([1, 1, step % 3 == 1])
        optimiser.ascend(gradient, Layout.of_runs(moving), rates)
        for run in np.flatnonzero(moving):
            alone[run].grad = torch.tensor(gradient[run])
            references[run].step()
    close(torch.tensor(network.parameters), torch.stack(alone).detach(), atol=1e-5, rtol=1e-4)


def test_clipping_shortens_only_long_gradients():
    network, layout = network_for([15, 1], runs=2, threads=None), Layout.of_runs(np.ones(2, int))
    network.parameters[:] = gradient = np.zeros((2, 16), np.float32)
    gradient[:, 3], gradient[:, 9] = 3, 4
    assert norms(gradient, layout).tolist() == [5, 5]
    Optimiser("sgd", network, np.array([1.0, 10.0])).ascend(gradient, layout, np.ones(2))
    np.testing.assert_allclose(network.parameters, gradient * [[0.2], [1]], rtol=1e-6)


def test_running_moments_equal_those_of_all_the_data():
    data, normaliser = (
        random(900, 2) * np.float32([1e-6, 1e3]) + np.float32([1e-5, 7]),
        Normaliser(1, 2),
    )
    for part in np.split(data, [1, 200]):
        normaliser.update(part, Layout.of_runs(np.array([len(part)])))
    np.testing.assert_allclose(normaliser.shift[0], data.mean(0), rtol=1e-4)
    np.testing.assert_allclose(normaliser.scale[0], 1 / data.std(0), rtol=1e-4)


def test_every_processors_tiles_give_the_same_bits():
    """LLVM maps any tile onto this processor, so AVX-512's can be tried without one."""

    def product(left, right, out):
        rows, inner, columns = len(left), len(right), right.shape[1]
        to, of = matrix(out, 0, columns, 1), matrix(left, 0, inner, 1)
        given = Product(
            to, to, of, matrix(right, 0, columns, 1), to, rows, inner, columns, IDENTITY
        )
        wide(given, 0, 6)
        narrow(given, 6, 12)
        one_row(given, 12, 13)

    wide, narrow = tiles(6, 4), tiles(6, 1)
    left, right, out = random(1, 37).repeat(13, 0), random(37, 144), np.zeros((13, 144), np.float32)
    kernel(product)(left, right, out)
    assert (out == out[0]).all()
    np.testing.assert_allclose(out, left.astype(float) @ right, atol=1e-5)
