"""However processes take turns at the queue, the batch is the same first episodes."""

import multiprocessing

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pgrun.rollout.base import Request
from pgrun.rollout.gym_player import EpisodeQueue, QueueCounts


@given(st.integers(1, 60), st.integers(1, 3), st.integers(2, 4), st.integers(0, 10**6))
def test_no_episode_that_the_batch_needs_is_cut_short(steps, width, processes, seed):
    rng, shared = np.random.default_rng(seed), multiprocessing.Value(QueueCounts)
    shared.get_obj().restart()
    lengths, request = (
        rng.integers(1, 20, steps),
        Request.for_one_run(0, 0, 0, steps)._replace(by_steps=True),
    )
    queues = [EpisodeQueue(request, 0, lambda _: width, shared) for _ in range(processes)]
    playing, whole = {queue: queue.take(0) for queue in queues}, set()
    while playing := {queue: chosen for queue, chosen in playing.items() if chosen}:
        queue = [*playing][rng.integers(len(playing))]
        is_cut = queue.is_overtaken()
        whole |= set() if is_cut else {*playing[queue]}
        playing[queue] = queue.take(1 if is_cut else lengths[playing[queue]].sum())
    assert whole >= {*range(np.searchsorted(lengths.cumsum(), steps) + 1)}


def test_an_episode_after_enough_steps_is_cut_short():
    shared, request = (
        multiprocessing.Value(QueueCounts),
        Request.for_one_run(0, 0, 0, 10)._replace(by_steps=True),
    )
    shared.get_obj().restart()
    first, second = (EpisodeQueue(request, 0, shared=shared) for _ in range(2))
    assert (first.take(0), second.take(0), second.is_overtaken()) == (range(1), range(1, 2), False)
    assert not first.take(10) and second.is_overtaken()
