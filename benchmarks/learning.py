"""What does each recipe reach? Seeds start at 0; the recipes were tuned on seeds from 1000."""

import argparse
import tempfile

import numpy as np

import pgrun

# How many seeds each gets.
RECIPES = {
    "env=cartpole": 20,
    "env=cartpole gamma=0.98": 20,
    "env=acrobot": 10,
    "env=pendulum": 10,
    "env=corridor": 10,
    "env=frozenlake": 10,
    "env=cliffwalking": 10,
    "env=taxi": 10,
    "env=mountaincar": 10,
    "env=gym env.id=FrozenLake8x8-v1": 10,
    "env=gym env.id=CliffWalking-v1": 10,
    "env=gym env.id=Taxi-v4": 10,
    "env=gym env.id=Pendulum-v1": 10,
    "experiment=corridor": 100,
    "experiment=corridor lr=6.103515625e-5": 100,
    "experiment=corridor_baseline": 200,
    "experiment=textbook": 256,
    "env=lunarlander": 3,
    "env=inverted_pendulum": 3,
    "env=halfcheetah": 3,
    "env=hopper": 3,
    "env=cartpole_positions stop_at=475": 10,
    "experiment=natural env=hopper critic.bootstrap=true": 3,
    "experiment=natural env=walker2d critic.bootstrap=true": 3,
    "experiment=clipped env=halfcheetah gamma=0.98 critic.bootstrap=true net.activation=relu": 3,
    "experiment=natural env=lunarlander gamma=0.999": 3,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="words from the recipes' names")
    words = parser.parse_args().only or [""]
    for line, seeds in RECIPES.items():
        if not any(word in line for word in words):
            continue
        with tempfile.TemporaryDirectory() as folder:
            runs = pgrun.train(
                [*line.split(), f"num_seeds={seeds}", f"output_dir={folder}", "plot=false"],
                quiet=True,
            )
            returns = [run.episode_log["episode_return"] for run in runs]
        finals = np.array([run.final_return for run in runs])
        threshold = runs[0].config["env"]["solved_at"]
        solved = "" if threshold is None else f"{(finals >= threshold).sum()} reach {threshold:g}, "
        print(
            f"{line}: median {np.median(finals):.4g} ({finals.min():.4g} to {finals.max():.4g}), "
            f"{seeds} seeds, {solved}"
            f"{np.median([run.steps for run in runs]):,.0f} steps, "
            f"warnings: {[warning['kind'] for run in runs for warning in run.warnings]}",
            flush=True,
        )
        if "textbook" in line:
            hundreds = np.reshape(returns, (seeds, -1, 100)).mean(2)
            print(
                f"  each 100 episodes: {hundreds.mean(0).round()}, deviation {hundreds.std(0).round()}"
            )
        if "corridor_baseline" in line:
            hundreds = np.reshape(returns, (seeds, -1, 100)).mean(2)
            print(f"  median of each 100 episodes: {np.median(hundreds, axis=0).round(1)}")


if __name__ == "__main__":
    main()
