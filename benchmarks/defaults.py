"""What does `pgrun env.id=…` reach with no other setting? 0 is random play, and 1 a hand-written rule.

It gives the median of five seeds, from 0; the recipe was tuned on seeds from 1000. With `--peers`, it
runs Stable-Baselines3's default PPO on one seed instead.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from timing import PEERS, timed

import pgrun

TASKS = str(Path(__file__).with_name("tasks"))
sys.path.append(TASKS)
MODULES = {name: __import__(name) for name in ("everyday_tasks", "held_out_tasks")}


def of_pgrun(env_id: str, settings: list[str]) -> tuple[list[float], float, list[str]]:
    """Each seed's return, a run's seconds of training on one core, and the kinds of warning."""
    with tempfile.TemporaryDirectory() as folder:
        fixed = [f"env.id={env_id}", "num_seeds=5", "plot=false", f"output_dir={folder}"]
        runs = pgrun.train([*fixed, *settings], quiet=True)
    kinds = [warning["kind"] for run in runs for warning in run.warnings]
    seconds = float(np.median([run.seconds for run in runs]))
    return [np.nan if run.error else run.final_return for run in runs], seconds, kinds


def of_peer(env_id: str, python: str) -> tuple[list[float], float, list[str]]:
    output = timed([python, str(PEERS / "sb3_default_ppo.py"), env_id], PYTHONPATH=TASKS)[1]
    result = json.loads(output.splitlines()[-1])
    return [result["return"]], result["seconds"], []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="tasks or their modules, and key=value settings")
    parser.add_argument("--peers", help="a Python with Stable-Baselines3 installed")
    options = parser.parse_args()
    settings = [word for word in options.words if "=" in word]
    chosen = set(options.words) - set(settings) or set(MODULES)
    for name, module in MODULES.items():
        tasks = [task for task in module.MARKS if chosen & {name, task}]
        ids, medians = [f"{name}:{task}-v0" for task in tasks], []
        if options.peers:  # two at a time, as pgrun's seeds are on two cores
            results = ThreadPoolExecutor(2).map(of_peer, ids, [options.peers] * len(ids))
        else:
            results = (of_pgrun(env_id, settings) for env_id in ids)
        for task, (returns, seconds, kinds) in zip(tasks, results, strict=True):
            at_random, of_rule = module.MARKS[task]
            scores = (np.array(returns) - at_random) / (of_rule - at_random)
            medians.append(np.median(scores))
            each = " ".join(f"{score:.2f}" for score in scores)
            print(
                f"{task:11}{medians[-1]:5.2f} {seconds:6.1f} s   {each}  {' '.join(kinds)}",
                flush=True,
            )
        if medians:
            print(f"{'Mean':11}{np.mean(medians):5.2f}")


if __name__ == "__main__":
    main()
