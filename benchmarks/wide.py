"""A wide pass over jobs that nothing was tuned on, to find cliffs. One warm timing for each.

Compare neighbouring rows. speed.py times the jobs that the JAX peer can do too.
"""

import argparse
import sys
import tempfile

from timing import PGRUN, RELEASE, time_pgrun, timed


def shared(
    hidden: str = "128",
    batch: int = 1,
    episodes: int = 1000,
    seeds: int = 1,
    limit: int = 200,
    env: str = "CartPole-v1",
) -> tuple[str, str]:
    """The same job for pgrun and for the peer."""
    return (
        f"experiment=textbook env.id={env} env.max_episode_steps={limit} net.hidden=[{hidden}] "
        f"episodes_per_update={batch} episodes={episodes} num_seeds={seeds}",
        f"jax_reinforce.py --env {env} --max-steps {limit} --hidden {hidden.replace(',', ' ')} "
        f"--batch {batch} --episodes {episodes} --seeds {seeds} --cpu-shards {2 - seeds % 2}",
    )


BESIDE_JAX = {
    **{
        f"net {hidden}": shared(hidden, 8, 2000)
        for hidden in ("8", "1024", "37,101", "64,64,64,64", "256,256")
    },
    "net 1024,1024": shared("1024,1024", 8, 200),
    "net 1024,1024, batch 1": shared("1024,1024", 1, 100),
    "batch 16": shared(batch=16, episodes=8000),
    "batch 1024": shared(batch=1024, episodes=51200),
    "3 runs": shared(seeds=3),
    "20 runs": shared(seeds=20),
    "2000 runs": shared(seeds=2000, episodes=100),
    "1-step episodes": shared(limit=1, batch=256, episodes=256_000),
    "10,000-step episodes": shared(limit=10_000, batch=2, episodes=100, env="MountainCar-v0"),
    "acrobot": shared(limit=500, batch=8, episodes=2000, env="Acrobot-v1"),
}
# Budgets are in steps, so that rows compare, and in sizes that no recipe uses.
ACROBOT = "env=gym env.id=Acrobot-v1 env.max_episode_steps=170 episodes_per_update=6"
RULES = {
    "batch": ACROBOT,
    "per_step": f"{ACROBOT} update=per_step episodes_per_update=1 critic.gradient_steps=1",
    "natural": f"{ACROBOT} experiment=natural",
    "clipped": f"{ACROBOT} experiment=clipped",
}
DENSE = "net.hidden=[48,40]"
PIXELS = "env=gym env.id=pixels:Pixels-v0 env.stateless=true env.max_episode_steps=90 episodes_per_update=8"
PLAIN = f"{ACROBOT} experiment=plain {DENSE}"
JOBS = {
    **{f"dense, {rule}": (f"{line} {DENSE}", 100_000) for rule, line in RULES.items()},
    **{
        f"torch, {rule}": (f"{RULES[rule]} {DENSE} net.compiled=false", 10_000)
        for rule in ("batch", "natural", "clipped")
    },
    **{
        f"gru, {rule}": (f"{RULES[rule]} net=gru net.hidden=[24]", 4000)
        for rule in ("batch", "natural", "clipped")
    },
    "conv, batch": (f"{PIXELS} net.hidden=[96] net=conv", 1400),
    "gymnasium": (f"{ACROBOT} {DENSE} env.compiled=false", 10_000),
    "table": ("env=gym env.id=Taxi-v4 episodes_per_update=6", 50_000),
    "own baseline": (f"{PLAIN} baseline._target_=ideas.TimeBaseline", 100_000),
    "own loss": (f"{PLAIN} loss._target_=ideas.LogitPenalty", 100_000),
    "own weights": (f"{PLAIN} shared_start=true group_size=3 weights._target_=ideas.Grpo", 100_000),
    **{
        f"baseline {name}": (f"{PLAIN} baseline={name}", 500_000)
        for name in ("none", "mean", "leave_one_out", "running", "linear", "value")
    },
}
SEEDS = (1, 10)
# The recipes have changed since the release, so these name all that costs time.
CRITIC = "critic.gradient_steps=24 critic.minibatches=6"
CLIPPED = f"{RULES['clipped']} {CRITIC} clipped.max_kl=null clipped.epochs=4"
SINCE_RELEASE = {
    **{
        f"clipped, {n} minibatches": (f"{CLIPPED} net.hidden=[37,101] clipped.minibatches={n}", 40_000)
        for n in (1, 5, 64)
    },
    "clipped, wide": (f"{CLIPPED} net.hidden=[300,200] clipped.minibatches=3", 12_000),
    "clipped, 90 actions": (f"{CLIPPED} env.id=lever:Levers env.max_episode_steps=50 {DENSE}", 10_000),
    "natural": (f"{RULES['natural']} net.hidden=[23,77,9]", 25_000),
    "per_step": (f"{PLAIN} update=per_step episodes_per_update=1 baseline=value", 40_000),
    "batch": (f"{PLAIN} baseline=value critic.gradient_steps=3 net.hidden=[75]", 200_000),
    "gru, batch": (f"{ACROBOT} experiment=plain net=gru net.hidden=[24]", 5000),
    "gru, clipped": (f"{CLIPPED} net=gru net.hidden=[24] clipped.minibatches=3", 3000),
    "torch, natural": (f"{RULES['natural']} {DENSE} net.compiled=false", 3000),
}  # fmt: skip

SWEEP = "-m experiment=textbook gamma=0.9,0.95,0.98,0.99 lr=3e-4,1e-3,3e-3,1e-2 num_seeds=16"
HUGE = "-m experiment=textbook episodes=300 episodes_per_update=10 gamma=range(0.9,0.999,0.004)"
COMMANDS = [
    "--help", "--cfg job", "output_dir=one", "eval one", "variance one", "export one --output p.pt2",
    "report one", "resume one episodes=2400",
    f"{SWEEP} output_dir=many", "report many", "eval many", "eval many env.compiled=true",
    f"{HUGE} lr=range(0.001,0.0205,0.001) num_seeds=10 output_dir=huge", "report huge", "resume huge",
    "-m env=cartpole,acrobot net=small,medium baseline=none,value episodes=400 num_seeds=4",
]  # fmt: skip
CALLS = [
    "one = pgrun.train({'experiment': 'textbook'}, quiet=True)",
    "one = pgrun.train({'experiment': 'textbook'}, quiet=True)",
    "pgrun.train({'experiment': 'textbook', 'plot': False}, quiet=True)",
    "runs = pgrun.train({'num_seeds': 12}, sweep={'gamma': [0.97, 0.995]}, quiet=True)",
    "pgrun.report(runs)",
    "pgrun.evaluate(runs, episodes=20, against='random')",
    "policy = pgrun.load(one[0])",
    "[policy.act([0, 0, 0, 0]) for _ in range(10_000)]",
]
_TIMED_CALLS = """
import sys, time, pgrun
for call in sys.argv[1:]:
    began = time.perf_counter()
    exec(call)
    print(f"{time.perf_counter() - began:6.2f} s  {call}")
"""


def time_jobs(names: list[str]) -> None:
    print(f"{'':24}" + "".join(f"{f'{seeds} seed(s): whole, a step':>28}" for seeds in SEEDS))
    for name in names:
        line, steps = JOBS[name]
        time_pgrun(f"{line} updates=1")
        timings = [time_pgrun(f"{line} steps={steps} num_seeds={seeds}") for seeds in SEEDS]
        cells = [f"{one.seconds:14.1f} s {1e6 / one.steps_per_second:8.2f} µs" for one in timings]
        print(f"{name:24}{''.join(cells)}", flush=True)


def time_beside_release() -> None:
    """How many times faster training is, at the better of two tries. Run make bench first."""
    print(f"{'':26}{'1 seed':>8}{'4 seeds':>8}")
    for name, (line, steps) in SINCE_RELEASE.items():
        ratios = []
        for seeds in (1, 4):
            job = f"{line} steps={steps} num_seeds={seeds}"
            speeds = [time_pgrun(side + job).steps_per_second for side in ("", RELEASE) * 2]
            ratios.append(f"{max(speeds[::2]) / max(speeds[1::2]):8.2f}")
        print(f"{name:26}{''.join(ratios)}", flush=True)


def time_commands() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for line in COMMANDS:
            print(f"{timed([PGRUN, *line.split()], folder)[0]:6.2f} s  pgrun {line}", flush=True)


def time_calls() -> None:
    """In one new process, as in a notebook."""
    with tempfile.TemporaryDirectory() as folder:
        print(timed([sys.executable, "-c", _TIMED_CALLS, *CALLS], folder)[1], end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="the starts of jobs' names, commands, release, or python"
    )
    starts = tuple(parser.parse_args().only or [""])
    if names := [name for name in JOBS if name.startswith(starts)]:
        time_jobs(names)
    if "commands".startswith(starts):
        time_commands()
    if "release".startswith(starts):
        time_beside_release()
    if "python".startswith(starts):
        time_calls()


if __name__ == "__main__":
    main()
