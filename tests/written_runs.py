"""Run directories whose returns the test chooses, and reports on them."""

import re
from pathlib import Path

import numpy as np
from helpers import csv_rows, settings_for
from msgspec.structs import replace

from pgrun.runner.results import sum_up
from pgrun.store.directory import find_runs
from pgrun.store.run import Record, Run, Summary


def write_run(folder, line, seed, returns, status="finished", length=10, batch=8, record=None):
    """The budget is the number of returns, unless `line` gives one."""
    if not re.search(r"\b(episodes|steps|updates)=", line):
        line += f" episodes={len(returns)}"
    settings = replace(settings_for(f"env.solved_at=50 plot=false {line}"), seed=seed)
    run, count = (
        Run(
            Path(folder, f"seed_{seed}").absolute(),
            settings,
            record or Record(depth=len(Path(folder).parts)),
        ),
        len(returns),
    )
    run.write()
    rows = [f"{n},{n * length},{value},{length}\n" for n, value in enumerate(returns, 1)]
    (run.path / "episodes.csv").write_text(
        "episode,steps,episode_return,episode_length\n" + "".join(rows)
    )
    ends = [*range(batch, count, batch), count][:count]
    rows = [f"{n},{end},{end * length},0.5\n" for n, end in enumerate(ends, 1)]
    (run.path / "updates.csv").write_text("update,episode,steps,train/entropy\n" + "".join(rows))
    final = float(np.mean(returns[-100:])) if count else None
    run.write_summary(
        Summary(status=status, seed=seed, episodes=count, updates=len(ends), final_return=final)
    )
    return run.path


def run_report(command, line="runs"):
    output = command(f"report {line} --output out").output
    return csv_rows("out/results.csv"), output


def closing_table():
    """What a sweep into runs/ ends with. It is quicker than a report, which draws figures."""
    root = Path("runs").absolute()
    text = sum_up(root, find_runs(root))
    return csv_rows("runs/results.csv"), text


def column(rows, name):
    return [float(row[name]) if row[name] else None for row in rows]
