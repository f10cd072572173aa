"""Sutton and Barto's REINFORCE on the short corridor, in plain Python: a reference for docs/results.md.

It shares no code with pgrun. Prints one JSON line, with the median over seeds of the mean return of
each 100 episodes.
"""

import argparse
import json
import math
import random
import statistics

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, default=2**-13)
parser.add_argument("--baseline-lr", type=float, default=0, help="0 for no baseline")
parser.add_argument("--per-step", action="store_true", help="move the policy at each t")
parser.add_argument("--seeds", type=int, default=100)
args = parser.parse_args()


def chance_of_right(theta):
    return 1 / (1 + math.exp(theta[0] - theta[1]))


def play(right, rng):
    cell, actions = 0, []
    while cell < 3 and len(actions) < 1000:
        actions.append(rng.random() < right)
        cell = max(cell + (1 if actions[-1] != (cell == 1) else -1), 0)
    return actions


def train(rng):
    theta, value, returns = [math.log(19) / 2, -math.log(19) / 2], 0.0, []
    for _ in range(1000):
        right = chance_of_right(theta)
        actions = play(right, rng)
        for t, action in enumerate(actions):
            advantage = t - len(actions) - value
            value += args.baseline_lr * advantage
            step = args.lr * advantage * (action - (chance_of_right(theta) if args.per_step else right))
            theta = [theta[0] - step, theta[1] + step]
        returns.append(-len(actions))
    return [statistics.fmean(returns[first : first + 100]) for first in range(0, 1000, 100)]


curves = [train(random.Random(seed)) for seed in range(args.seeds)]
print(json.dumps({"curve": [round(statistics.median(column), 1) for column in zip(*curves)]}))
