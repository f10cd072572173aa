"""Does each recipe reach its mark? Seeds start at 0; the recipes were tuned on seeds from 1000."""

import argparse
import contextlib
import io
import tempfile

import numpy as np

import pgrun
from pgrun.store.tables import read_table

# Seeds, and the mark for the median final return.
RECIPES = {
    "env=cartpole": (20, 475),
    "env=cartpole gamma=0.98": (20, 475),
    "env=acrobot": (10, -100),
    "env=pendulum": (10, -200),
    "env=corridor": (10, -12.5),
    "experiment=corridor": (100, -13),
    "experiment=corridor lr=6.103515625e-5": (100, -16),
    "experiment=corridor_baseline": (200, -13),
    "experiment=textbook": (256, 175),
    "env=lunarlander": (3, 200),
    "env=inverted_pendulum": (3, 950),
    "env=halfcheetah": (3, 900),
    "env=hopper": (3, 800),
    "env=cartpole_positions stop_at=475": (10, 475),
    "experiment=natural env=hopper critic.bootstrap=true": (3, 2500),
    "experiment=natural env=walker2d critic.bootstrap=true": (3, 3300),
    "experiment=clipped env=halfcheetah gamma=0.98 critic.bootstrap=true net.activation=relu": (
        3,
        5000,
    ),
    "experiment=natural env=lunarlander gamma=0.999": (3, 250),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="words from the recipes' names")
    words = parser.parse_args().only or [""]
    for line, (seeds, mark) in RECIPES.items():
        if not any(word in line for word in words):
            continue
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            runs = pgrun.train(
                [*line.split(), f"num_seeds={seeds}", f"output_dir={folder}", "plot=false"]
            )
            returns = [read_table(run.directory / "episodes.csv")["episode_return"] for run in runs]
        finals = np.array([run.final_return for run in runs])
        print(
            f"{line}: median {np.median(finals):.1f} ({finals.min():.1f} to {finals.max():.1f}), "
            f"{(finals >= mark).sum()} of {seeds} seeds reach {mark}, "
            f"{np.median([run.steps for run in runs]):,.0f} steps",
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
