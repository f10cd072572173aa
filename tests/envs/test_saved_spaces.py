"""Spaces as a checkpoint holds them, and as an export lays them out in columns."""

import json
from collections import OrderedDict

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces

import pgrun
from pgrun.envs.actions import ActionAdapter
from pgrun.envs.saved_spaces import saved_spaces, spaces_text

SEEN = spaces.Dict(
    OrderedDict(
        stock=spaces.Box(-1, 1, (2, 2)),
        day=spaces.Discrete(3, start=1),
        more=spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[0, -1]), spaces.MultiBinary(2)]),
    )
)
DONE = spaces.Dict(
    OrderedDict(
        price=spaces.Box(0, 5, (2,)),
        order=spaces.Tuple([spaces.Box(0, 9, (1,), int), spaces.Discrete(3, start=5)]),
        doors=spaces.MultiBinary(2),
    )
)


@pytest.mark.parametrize(
    "space",
    [
        SEEN,
        DONE,
        spaces.Box(np.array([-np.inf, 0.1]), np.array([0.3, np.inf]), dtype=np.float64),
        spaces.Box(-np.inf, 2**62 + 1, (2,), np.int64),
        spaces.Box(0.1, 0.7, ()),
        spaces.Box(0, 1, (2,), bool),
        spaces.Box(0, 255, (4, 210, 160, 3), np.uint8),
        spaces.Box(0, np.ones((64, 64, 3), np.float32) * np.float32([1, 2, 3])),
        spaces.MultiDiscrete([[2, 3], [2, 3]], np.int8),
        spaces.MultiBinary([2, 3]),
        spaces.Dict([(2, spaces.Discrete(2, dtype=np.int8)), ("1", spaces.Discrete(3))]),
        spaces.Text(4, min_length=2, charset="zyx"),
        spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1)]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_a_space_comes_back_the_same_from_a_short_text(space):
    text = spaces_text(space, two := spaces.Discrete(2), ActionAdapter(two).actions)
    again = saved_spaces(text).observation
    assert again == space and repr(again) == repr(space) and len(text) < 1000
    space.seed(0)
    again.seed(0)
    np.testing.assert_array_equal(*(spaces.flatten(s, s.sample()) for s in (space, again)))


def test_a_space_that_is_not_plain_data_is_not_saved():
    assert (
        saved_spaces(spaces_text(spaces.Dict({(0, 1): SEEN}), DONE, ActionAdapter(DONE).actions))
        is None
    )


class Depot(gym.Env):
    observation_space, action_space = SEEN, DONE

    def __init__(self, costs):
        pass

    def reset(self, seed=None, options=None):
        return SEEN.sample(), {"action_mask": {"doors": None}}

    def step(self, action):
        return SEEN.sample(), 1.0, True, False, {"action_mask": {"doors": None}}


def part_of(value, columns):
    for key in columns["path"]:
        value = value[key]
    return value


def test_an_export_says_what_each_column_holds(command):
    settings = {"updates": 1, "episodes_per_update": 2, "plot": False, "output_dir": "run"}
    env = {"action_mask": True, "kwargs": {"costs": {1: 0.5}}}
    pgrun.train(settings | {"env": env, "init.output_scale": 3}, env=Depot)
    output = command("export run --greedy --output p.pt2").output
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert {"4:7 day: one-hot for 1 to 3", "0:3 order[1]: flags for 5 to 7"} <= {*lines}
    assert {"0:4 stock: as is, [2, 2] row by row", "3:5 price: as is"} <= {*lines}

    exported = torch.export.load("p.pt2", extra_files=(files := {"pgrun.json": ""})).module()
    about, policy = json.loads(files["pgrun.json"]), pgrun.load("run")
    assert yaml.safe_load(about["env_yaml"])["kwargs"] == env["kwargs"]
    SEEN.seed(0)
    for order in (5, 6, 7):
        observation, flat = SEEN.sample(), np.zeros(14, np.float32)
        for columns in about["columns"]["observation"]:
            if columns["encoding"] == "one-hot":
                flat[columns["start"] + part_of(observation, columns) - columns["first"]] = 1
            else:
                flat[columns["start"] : columns["stop"]] = part_of(observation, columns).ravel()
        np.testing.assert_array_equal(flat, spaces.flatten(SEEN, observation))

        wanted, mask = {"order": (None, order), "doors": [order % 2, 1]}, np.zeros(7, bool)
        for columns in about["columns"]["action_mask"]:
            mask[columns["start"] + part_of(wanted, columns) - columns["first"]] = True
        (row,) = exported(torch.tensor(flat[None]), torch.tensor(mask[None])).numpy()
        action = policy.act(observation, True, {"order": (None, mask[:3]), "doors": mask[3:]})
        assert action["order"][1] == order and action["doors"].tolist() == wanted["doors"]
        assert [c["name"] for c in about["columns"]["action"]] == [
            "order[1]",
            "doors",
            "price",
            "order[0]",
        ]
        for columns in about["columns"]["action"]:
            values = row[columns["start"] : columns["stop"]].reshape(columns["shape"])
            np.testing.assert_allclose(values, part_of(action, columns), atol=1e-5)
