"""pgrun beside its peers: whole processes, warm caches, all cores, runs alternating.

pgrun writes its logs and checkpoints; the peers write nothing. Exits 1 if a row misses its floor.
"""

import argparse
import dataclasses
import statistics
import sys

from timing import median_of, time_peer, time_pgrun


@dataclasses.dataclass(frozen=True)
class Row:
    pgrun: str
    peer: str
    floor: float | None
    goal: float | None = None
    repeats: int = 5
    by_steps: bool = False  # compare training steps/s, since the two sides take different steps
    warm_peer: bool = True  # the peer has a compile cache to fill


TEXTBOOK = "experiment=textbook"
ROWS = {
    "one-jax": Row(TEXTBOOK, "jax_reinforce.py", 1.5, 2, repeats=7),
    "one-torch": Row(TEXTBOOK, "torch_reinforce.py", 9, 12, repeats=3, warm_peer=False),
    "one-tianshou": Row(TEXTBOOK, "tianshou_reinforce.py", None, repeats=1, warm_peer=False),
    "256-runs": Row(
        f"-m {TEXTBOOK} gamma=0.9,0.95,0.98,0.99 lr=3e-4,1e-3,3e-3,1e-2 num_seeds=16",
        "jax_reinforce.py --gamma 0.9 0.95 0.98 0.99 --lr 3e-4 1e-3 3e-3 1e-2 --seeds 16 --cpu-shards 2",
        3, 5, repeats=3,
    ),
    "large-batch": Row(
        f"{TEXTBOOK} env.max_episode_steps=500 net=medium net.activation=relu episodes_per_update=64 "
        "episodes=12800 gamma=0.99 lr=3e-3",
        "jax_reinforce.py --max-steps 500 --hidden 64 64 --batch 64 --episodes 12800 --gamma 0.99 --lr 3e-3",
        2, 2.5,
    ),
    "lunarlander": Row(
        f"{TEXTBOOK} env=lunarlander", "torch_reinforce.py --env LunarLander-v3 --max-steps 1000",
        4, repeats=1, by_steps=True, warm_peer=False,
    ),
    "solve": Row(
        "env=cartpole stop_at=475 seed={repeat}", "sb3_ppo.py --seed {repeat}",
        4, 7, repeats=3, warm_peer=False,
    ),
    "gpu": Row(
        f"{TEXTBOOK} num_seeds=4096 device=cuda", "jax_reinforce.py --seeds 4096",
        2, 5, repeats=3, by_steps=True,
    ),
}  # fmt: skip


def measure(name: str, row: Row, peer_python: str) -> bool:
    time_pgrun(f"{row.pgrun.format(repeat=0)} updates=1")
    if row.warm_peer:
        time_peer(peer_python, row.peer)
    ours, theirs = [], []
    for repeat in range(row.repeats):
        ours.append(time_pgrun(row.pgrun.format(repeat=repeat)))
        theirs.append(time_peer(peer_python, row.peer.format(repeat=repeat)))
    ratios = [
        a.steps_per_second / b.steps_per_second if row.by_steps else b.seconds / a.seconds
        for a, b in zip(ours, theirs, strict=True)
    ]
    ratio = statistics.median(ratios)
    sides = [
        f"{median_of(side, 'seconds'):.2f} s ({median_of(side, 'training_seconds'):.2f} s, "
        f"{median_of(side, 'steps_per_second'):,.0f}/s)"
        for side in (ours, theirs)
    ]
    passed = row.floor is None or ratio >= row.floor
    spread = f"{ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}, n={row.repeats})"
    targets = f"{row.floor or '-'} / {row.goal or '-'}{'' if passed else '  MISSED'}"
    print(f"{name:14}{sides[0]:34}{sides[1]:34}{spread:32}{targets}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; default: all but gpu")
    parser.add_argument(
        "--peers", required=True, help="a Python with peers/requirements.txt installed"
    )
    options = parser.parse_args()
    print(
        f"{'':14}{'pgrun (training, steps)':34}{'peer (training, steps)':34}{'ratio':32}floor / goal"
    )
    names = options.rows or [name for name in ROWS if name != "gpu"]
    passed = [measure(name, ROWS[name], options.peers) for name in names]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
