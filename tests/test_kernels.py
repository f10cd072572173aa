"""Every kernel against plain torch."""

import numpy as np
import pytest
import torch
from helpers import CPU
from hypothesis import given
from hypothesis import strategies as st

from pgrun.kernels.segments import Segments
from pgrun.kernels.threads import Threads
from pgrun.policy.mlp import Mlp
from pgrun.policy.normaliser import RunningMoments
from pgrun.policy.parameters import Parameters
from pgrun.updates.optimisers import Adam, Sgd, clipped, norms

lengths = st.lists(st.integers(0, 300), min_size=1, max_size=5).filter(any).map(np.array)
close = torch.testing.assert_close


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def passes(network, parameters, inputs, runs, slopes):
    values = parameters.values.clone().requires_grad_()
    outputs = network(values, inputs, runs)[:, : len(inputs)].T
    return outputs.detach(), torch.autograd.grad((outputs * slopes).sum(), values)[0]


def network_and_batch(sizes, activation, steps, threads=1):
    mlp = Mlp(sizes, activation, Threads(threads))
    initial = np.array([mlp.initial(seed) for seed in range(len(steps))])
    batch = (
        random(steps.sum(), sizes[0]),
        Segments(steps, CPU),
        random(steps.sum(), sizes[-1], seed=1),
    )
    return mlp, Parameters(initial, mlp.columns, mlp.size, CPU), *batch


@given(
    st.lists(st.integers(1, 90) | st.just(256), min_size=2, max_size=6),
    st.sampled_from(["relu", "tanh"]),
    lengths | st.just(np.array([4500, 3])),
)
def test_mlp_matches_torch_layers(sizes, activation, steps):
    mlp, parameters, inputs, runs, slopes = network_and_batch(sizes, activation, steps)
    for network in (mlp, mlp.plain):
        outputs, gradient = passes(network, parameters, inputs, runs, slopes)
        for run, own in enumerate(map(slice, runs.bounds, runs.bounds[1:])):
            layers = mlp.as_module(parameters.compact(parameters.values)[run]).double()
            expected = layers(inputs[own].double())
            parts = torch.autograd.grad((expected * slopes[own]).sum(), layers.parameters())
            wanted = torch.cat([part.flatten() for part in parts])
            close(outputs[own].double(), expected, atol=1e-5, rtol=1e-5)
            # By norm: a ReLU within rounding of its kink may fall on either side.
            assert (parameters.compact(gradient)[run] - wanted).norm() <= 2e-3 * wanted.norm()
        assert parameters.compact(gradient).count_nonzero() == gradient.count_nonzero(), (
            "padding moved"
        )


def test_thread_count_changes_no_bit():
    results = [
        passes(*network_and_batch([4, 64, 64, 2], "tanh", np.array([9000, 50]), n)) for n in (1, 3)
    ]
    close(*results, atol=0, rtol=0)


def test_tanh_is_accurate_to_float32():
    mlp, inputs = Mlp([1, 1, 1], "tanh", Threads()), torch.linspace(-30, 30, 100_001)[:, None]
    identity = Parameters(np.array([[1.0, 0, 1, 0]]), mlp.columns, mlp.size, CPU)
    outputs = mlp(identity.values, inputs, Segments(np.array([len(inputs)]), CPU))[0, : len(inputs)]
    close(outputs.double(), inputs[:, 0].double().tanh(), atol=5e-7, rtol=0)


def test_initial_weights_follow_torch_linear():
    mlp = Mlp([4, 400, 50], "relu", Threads())
    layers = mlp.as_module(torch.tensor(mlp.initial(0), dtype=torch.float32))
    for layer, bound in ((layers[0], 0.5), (layers[2], 0.05)):
        assert 0.98 * bound < layer.weight.abs().max() <= bound
        assert 0.8 * bound < layer.bias.abs().max() <= bound
        assert layer.weight.std().item() == pytest.approx(bound / 3**0.5, rel=0.05)


@given(lengths, st.floats(0, 1))
def test_segment_operations(steps, discount):
    segments, table, weights = Segments(steps, CPU), random(3, steps.sum()), random(len(steps), 3)
    parts = table.double().split(steps.tolist(), dim=1)
    means = torch.stack([part.sum(1) / max(part.shape[1], 1) for part in parts])
    squares = torch.stack([part.square().sum(1) / max(part.shape[1], 1) for part in parts])
    for mean, moments, gram, weighted in (
        (segments.mean_and_variance, segments.moments, segments.gram, segments.weighted_rows),
        (
            segments.plain_mean_and_variance,
            segments.plain_moments,
            segments.plain_gram,
            segments.plain_weighted_rows,
        ),
    ):
        close(mean(table.T), torch.stack([means, squares - means**2]))
        close(torch.tensor(moments(list(table))), torch.stack([means.T, squares.T]))
        close(gram(table), torch.stack([part @ part.T for part in parts]), atol=1e-3, rtol=1e-5)
        close(
            weighted(table, weights),
            torch.cat([w @ p.float() for w, p in zip(weights, parts, strict=True)]),
        )

    episodes = Segments(steps[steps > 0], CPU)
    expected = [
        (part[0, t:] * discount ** torch.arange(part.shape[1] - t).double()).sum()
        for part in parts
        for t in range(part.shape[1])
    ]
    for discounted_sum in (episodes.discounted_sum, episodes.plain_discounted_sum):
        close(
            discounted_sum(table[0], np.full(len(episodes), discount)),
            torch.stack(expected).float(),
        )


@pytest.mark.parametrize(("ours", "theirs"), [(Adam, torch.optim.Adam), (Sgd, torch.optim.SGD)])
def test_optimisers_match_torch_run_by_run(ours, theirs):
    rates = np.array([1e-3, 0.1, 0.02])
    parameters = Parameters(random(3, 32).numpy(), np.arange(32), 32, CPU)
    alone = [row.clone().requires_grad_() for row in parameters.values]
    optimiser, references = (
        ours(parameters),
        [theirs([p], lr=r) for p, r in zip(alone, rates, strict=True)],
    )
    for step in range(60):
        gradient, moving = (
            random(3, 32, seed=step) * torch.logspace(-9, 3, 32),
            np.array([True, True, step % 3 == 1]),
        )
        optimiser.step(gradient, rates * moving)
        for run in np.flatnonzero(moving):
            alone[run].grad = gradient[run]
            references[run].step()
    close(parameters.values, torch.stack(alone).detach(), atol=1e-5, rtol=1e-4)


def test_clipping_shortens_only_long_gradients():
    gradient = torch.zeros(2, 16)
    gradient[:, 3], gradient[:, 9] = 3, 4
    assert norms(gradient).tolist() == [5, 5]
    close(clipped(gradient, np.array([1.0, 10.0])), gradient * torch.tensor([[0.2], [1]]))


def test_running_moments_equal_those_of_all_the_data():
    data, moments = (
        random(500, 2) * torch.tensor([1e-6, 1e3]) + torch.tensor([1e-5, 7.0]),
        RunningMoments(1, 2, CPU),
    )
    for part in data.split([1, 199, 300]):
        moments.update(part, Segments(np.array([len(part)]), CPU))
    close(moments.shift[0], data.mean(0), atol=0, rtol=1e-4)
    close(moments.scale[0], 1 / data.std(0, correction=0), atol=0, rtol=1e-4)
