"""`schedule.KEY`, against known values."""

import numpy as np
import pytest
from helpers import assert_same_run, learner_for
from test_rich_dynamics import LADDER

from pgrun.store.run import read_run
from pgrun.training.learner import Learner

CLIMB = f"{LADDER} env.action_mask=true episodes_per_update=1"  # always three steps up


def test_the_rate_moves_linearly_through_its_values(train):
    (run,) = train(f"{CLIMB} episodes=8 schedule.lr=[0,0.4,0.2]")
    np.testing.assert_allclose(run.update_log["train/lr"], [0, 0.1, 0.2, 0.3, 0.4, 0.35, 0.3, 0.25])


@pytest.mark.parametrize("key", ["size", "env.kwargs.size"])
def test_each_run_of_a_population_follows_its_own_budget(train, key):
    short, long = train(f"-m {CLIMB} episodes=4,8 schedule.{key}=[1,5] cores=1")
    assert short.episode_log["episode_return"].tolist() == [3, 6, 9, 12]
    assert long.episode_log["episode_return"].tolist() == [3, 4.5, 6, 7.5, 9, 10.5, 12, 13.5]
    assert read_run(long.directory).settings.env.kwargs == {"size": 5}, "the task is where it ends"


def test_a_whole_number_is_rounded(train):
    (run,) = train(f"{CLIMB} episodes=5 schedule.start=[3,1]")
    assert run.episode_log["episode_length"].tolist() == [1, 1, 2, 2, 3]


def test_gamma_and_the_bonus_reach_the_gradient():
    learner = learner_for(f"{CLIMB} episodes=2 schedule.gamma=[1,0] schedule.entropy_bonus=[0,4]")
    learner.counters.add(learner.collect())
    estimator, batch = learner.estimator, learner.collect()
    estimate = estimator.estimate(batch)
    assert estimate.returns.tolist() == [1.75, 1.5, 1]
    assert estimator.objective(learner.policy, batch, estimate).terms.entropy_bonus == 2


def test_a_resume_goes_on_where_the_schedules_were(train, command, monkeypatch):
    line = f"{LADDER} episodes=80 schedule={{lr:[0.01,0],gamma:[0.5,1],size:[1,3]}}"
    (whole,), collect = train(line), Learner.collect

    def fail_halfway(self):
        assert self.counters.episodes[0] != 40
        return collect(self)

    with monkeypatch.context() as patched:
        patched.setattr(Learner, "collect", fail_halfway)
        assert train(f"{line} output_dir=part")[0].episodes == 40
    command("resume part --trust")
    assert_same_run(whole.directory, "part")


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("schedule.sise=[1,2]", "Did you mean size?"),
        ("schedule.size=[1,2] env.compiled=false", "compiled dynamics"),
        ("schedule.size=[1,2] +env.kwargs.size=7", "ends at 2"),
        ("schedule.start=[1,2.5]", "ends at 2.5"),
        ("schedule.gamma=[0.5,2]", "from 0 to 1"),
        ("schedule.lr=0.1", "a list"),
        ("schedule.size=4", "a list"),
        ("schedule.lr=[0,0]", "above 0"),
        ("schedule.lr=[0.1,0] lr=0.2", "lr has no effect with schedule.lr"),
        ("schedule.lr=[0.1,0] update=natural", "no effect with update=natural"),
    ],
)
def test_a_schedule_that_cannot_be_followed_is_refused(refusal, more, words):
    assert words in refusal(f"{LADDER} {more}")
