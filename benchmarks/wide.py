"""A wide pass over jobs that nothing was tuned on, to find cliffs. One warm timing for each.

Compare neighbouring rows. speed.py times the jobs that the JAX peer can do too.
"""

import argparse
import sys
import tempfile

from timing import PGRUN, time_pgrun, timed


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


MANY = "experiment=textbook episodes_per_update=4 num_seeds=64"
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
ALONE = {
    **{
        f"baseline {name}": f"{MANY} baseline={name}"
        for name in ("none", "mean", "leave_one_out", "running", "linear", "value")
    },
    **{
        f"lone baseline {name}": f"experiment=textbook baseline={name}"
        for name in ("none", "running", "linear", "value")
    },
    "tanh": f"{MANY} net.activation=tanh",
    "pendulum": f"{MANY} env=pendulum",
    "torch": "experiment=textbook net.compiled=false episodes=300",
    "torch, batch 64": "experiment=textbook net.compiled=false episodes_per_update=64 episodes=12800",
    "per_step with a critic": "experiment=textbook update=per_step baseline=value",
    "per_step, 64 runs": "experiment=corridor_baseline num_seeds=64",
    "group sweep": (
        "-m env=cartpole,acrobot net=small,medium baseline=none,value episodes=400 num_seeds=4"
    ),
}


def time_commands() -> None:
    script = "import pgrun; [pgrun.train(['experiment=textbook', 'plot=false']) for _ in range(2)]"
    with tempfile.TemporaryDirectory() as folder:
        for line in (
            "--help", "--cfg job", "output_dir=one", "eval one", "variance one", "export one --output p.pt2",
            "resume one episodes=2400",
            "-m experiment=textbook gamma=0.9,0.95,0.98,0.99 lr=3e-4,1e-3,3e-3,1e-2 "
            "num_seeds=16 output_dir=many",
            "report many", "resume many plot=false", "eval many --episodes 10",
        ):  # fmt: skip
            print(f"{timed([PGRUN, *line.split()], folder)[0]:6.2f} s  pgrun {line}", flush=True)
        print(f"{timed([sys.executable, '-c', script], folder)[0]:6.2f} s  pgrun.train, twice")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="the starts of jobs' names, or 'commands'")
    options = parser.parse_args()
    for name, line in ALONE.items():
        if not name.startswith(tuple(options.only or [""])):
            continue
        time_pgrun(f"{line} updates=1")
        ours = time_pgrun(line)
        print(
            f"{name:24}{ours.seconds:6.2f} s {1e6 / ours.steps_per_second:8.2f} µs a step",
            flush=True,
        )
    if "commands" in (options.only or ["commands"]):
        time_commands()


if __name__ == "__main__":
    main()
