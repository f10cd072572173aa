"""Does evaluation bear out the clear leads that training's table finds? And is `best` the best?

Each sweep runs on several separate sets of seeds. A lead is reversed if the loser's final policies
have the higher interquartile mean on new episodes. The exit status is 1 if over 2.5% are.
Words on the command line choose among the sweeps.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces

import pgrun
from pgrun.envs import Dynamics, register, uniform
from pgrun.reports.statistics import CLEAR_LEAD, STATISTICS, chance_of_leading

SEEDS, REPEATS, IQM = 10, 3, STATISTICS["iqm"]
SWEEPS = {
    "Few long episodes": "env=pendulum env.max_episode_steps=1000 episodes_per_update=1 episodes=150 "
    "lr=1e-4,1e-3,3e-3,3e-2",
    "Many one-step episodes": "env=gym env.id=Offer-v0 episodes=16000 lr=1e-5,3e-5,1e-4,1e-3",
    "Lengths that grow": "experiment=natural env=cartpole steps=20000 "
    "natural.max_kl=0.003,0.01,0.03,0.1,0.2",
    "Lengths that shrink": "env=acrobot episodes=200 lr=3e-4,1e-3,3e-3,1e-2,3e-2",
    "A late collapse": "experiment=textbook episodes=800 lr=5e-4,1e-3,3e-3,0.01,0.03",
    "A budget in steps": "experiment=plain steps=60000 lr=1e-3,5e-3,2e-2 baseline=none,value",
}


def reset(state: np.ndarray, rng: np.ndarray) -> None:
    state[0] = uniform(rng, -1.0, 1.0)


def step(state: np.ndarray, action: np.ndarray, rng: np.ndarray) -> tuple[float, bool]:
    """The offer that suits the customer is taken more often."""
    chance = 0.5 + 0.3 * state[0] * (2 * action[0] - 1)
    return 1.0 if uniform(rng, 0.0, 1.0) < chance else 0.0, True


def observe(state: np.ndarray, observation: np.ndarray) -> None:
    observation[0] = state[0]


register(
    "Offer-v0",
    Dynamics(reset, step, observe, state_size=1),
    spaces.Box(-1, 1, (1,)),
    spaces.Discrete(2),
    max_episode_steps=1,
)


def evaluated(runs: list, checkpoint: str | int) -> np.ndarray:
    """[settings, seeds, episodes]. Every checkpoint of a run plays the same episodes."""
    length = runs[0].steps / runs[0].episodes
    count = 3000 if length == 1 else 10 if length > 1000 else 50
    results = pgrun.evaluate(runs, {"env.compiled": True}, episodes=count, checkpoint=checkpoint)
    return np.reshape([result["returns"] for result in results], (-1, SEEDS, count))


def reversals(scores: np.ndarray, truth: np.ndarray) -> list[bool]:
    """One for each pair of settings in which the first has a clear lead."""
    return [
        IQM(truth[first]) < IQM(truth[second])
        for first, second in itertools.permutations(range(len(scores)), 2)
        if chance_of_leading(scores[first], scores[second], IQM) >= CLEAR_LEAD
    ]


def main() -> int:
    print(
        "| Sweep | Clear leads | Reversed | With the last 100 episodes | `best` far below `last` |"
    )
    everything = []
    for name, line in SWEEPS.items():
        if not any(word in name for word in sys.argv[1:] or [""]):
            continue
        ours, of_100, is_far_below = [], [], []
        for repeat in range(REPEATS):
            with tempfile.TemporaryDirectory() as folder:
                fixed = f"-m seed={repeat * SEEDS} num_seeds={SEEDS} plot=false"
                arguments = [*f"{fixed} {line}".split(), f"output_dir={Path(folder)}"]
                runs = pgrun.train(arguments, quiet=True)
                last, best = evaluated(runs, "last"), evaluated(runs, "best")
                recent = [run.episode_log["episode_return"][-100:].mean() for run in runs]
            truth, gaps = last.mean(2), last - best
            ours += reversals(np.reshape([run.final_return for run in runs], truth.shape), truth)
            of_100 += reversals(np.reshape(recent, truth.shape), truth)
            # By a tenth of the sweep's range, and by more than chance.
            noise = 3 * gaps.std(2) / gaps.shape[2] ** 0.5
            is_far_below += (gaps.mean(2) > np.maximum(np.ptp(truth) / 10, noise)).ravel().tolist()
        print(
            f"| {name} | {len(ours)} | {sum(ours)} | {sum(of_100)} of {len(of_100)} "
            f"| {sum(is_far_below)} of {len(is_far_below)} runs |",
            flush=True,
        )
        everything += ours
    return int(np.mean(everything) > 1 - CLEAR_LEAD)


if __name__ == "__main__":
    sys.exit(main())
