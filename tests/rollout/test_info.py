"""The user's own metrics, from `info` to the logs."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same_run, board_scalars, csv_rows

from pgrun.store.tables import read_table

LINE = "experiment=plain env=gym env.id=test_info:Kiosk episodes_per_update=4"


class Kiosk(gym.Env):
    """Episode n ends with n % 3 stock-outs. Success is mentioned only when it happens."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, first_success=10**6):
        self.number, self.first_success = 0, first_success

    def reset(self, seed=None, options=None):
        self.number, self.t = self.number + 1, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        info = {"stockouts": self.number % 3 * (self.t == 2), "cost": {"fixed": np.float32([0.5])}}
        info |= {"name": "corner", "history": [1, 2]} | ({"odd": True} if self.number % 2 else {})
        if self.number >= self.first_success and self.number % 2 == 0:
            info["is_success"] = True
        return np.zeros(1, np.float32), float(action), self.t == 2, False, info

    def state_dict(self):
        return self.number

    def load_state_dict(self, number):
        self.number = number


def test_asked_keys_reach_the_csv_and_tensorboard(train, capsys):
    (run,) = train(f"{LINE} episodes=8 env.log_info=[stockouts,cost.fixed,odd]")
    table = read_table(run.directory / "episodes.csv")
    assert list(table)[4:] == ["info/stockouts", "info/cost.fixed", "info/odd"]
    assert table["info/stockouts"].tolist() == [1, 2, 0, 1, 2, 0, 1, 2]
    assert table["info/cost.fixed"].tolist() == [0.5] * 8
    np.testing.assert_equal(table["info/odd"], [1, np.nan] * 4)
    assert board_scalars(run.directory, "info/stockouts")[:3] == [(2, 1), (4, 2), (6, 0)]
    assert board_scalars(run.directory, "info/odd") == [(2, 1), (6, 1), (10, 1), (14, 1)]
    assert capsys.readouterr().err.count("no odd in its info") == 1


def test_an_environment_that_never_tells_of_success_has_no_column(train):
    (run,) = train(f"{LINE} episodes=8")
    assert len(csv_rows(run.directory / "episodes.csv")[0]) == 4


def test_success_is_logged_from_its_first_mention_even_after_a_crash(train, command):
    line = f"{LINE} +env.kwargs.first_success=10"
    train(f"{line} episodes=16 output_dir=whole")
    cells = [row["info/is_success"] for row in csv_rows("whole/episodes.csv")]
    assert cells == [""] * 9 + ["1", "0"] * 3 + ["1"]

    # The column is added after the checkpoint, and then the process dies.
    train(f"{line} episodes=8 output_dir=crashed")
    shutil.copy("crashed/checkpoint.safetensors", "early")
    command("resume crashed --trust episodes=12")
    shutil.copy("early", "crashed/checkpoint.safetensors")
    command("resume crashed --trust episodes=16")
    assert_same_run("whole", "crashed", budget_differs=True)


def test_a_resaved_log_keeps_its_metrics(train):
    (run,) = train(f"{LINE} episodes=4 env.log_info=cost.fixed")
    path = Path(run.directory, "episodes.csv")
    path.write_text(path.read_text().replace(",", ";").replace("0.5", "0,5"), "utf-8-sig")
    assert read_table(path)["info/cost.fixed"].tolist() == [0.5] * 4


@pytest.mark.parametrize("key", ["name", "history", "cost"])
def test_what_is_not_one_number_is_refused(train, key):
    (run,) = train(f"{LINE} episodes=4 env.log_info=[{key}]")
    assert f"single numbers, and {key} was" in run.error
