"""Time whole commands, in a scratch directory."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

PGRUN = str(Path(sys.executable).with_name("pgrun"))
ROOT = Path(__file__).parents[1]
PEERS = ROOT / "benchmarks" / "peers"
RELEASE = "0.2.0: "


@dataclasses.dataclass(frozen=True)
class Timing:
    seconds: float  # the whole process
    training_seconds: float
    steps: int
    score: float | None = None  # the first run's

    @property
    def steps_per_second(self) -> float:
        return self.steps / self.training_seconds


def with_examples() -> dict[str, str]:
    """The variables under which a command can import pixels.py and the examples."""
    folders = PEERS.parent, ROOT / "examples"
    path = os.pathsep.join(map(str, folders))
    # Python's own cache must be warm too, as pip leaves it for the peers.
    return os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": ""}


def timed(
    arguments: Sequence[str], folder: str | None = None, **variables: str
) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run(
        arguments,
        cwd=folder,
        env=with_examples() | variables,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return time.perf_counter() - began, done.stdout


def time_pgrun(line: str, empty_cache: bool = False) -> Timing:
    """A line that starts with RELEASE goes to that version. There is a figure only if it asks for one."""
    words = line.removeprefix(RELEASE).split() + ["plot=false"] * ("plot=" not in line)
    with tempfile.TemporaryDirectory() as folder:
        variables = {"NUMBA_CACHE_DIR": f"{folder}/cache"} if empty_cache else {}
        if line.startswith(RELEASE):
            paths = str(ROOT / ".venv-release"), with_examples()["PYTHONPATH"]
            variables["PYTHONPATH"] = os.pathsep.join(paths)
        seconds, _ = timed([PGRUN, *words], folder, **variables)
        summaries = list(Path(folder).rglob("summary.json"))
        runs = [json.loads(path.read_text()) for path in summaries]
        # Pieces train side by side or one after another, so take the span from first start to last end.
        ends = [path.stat().st_mtime for path in summaries]
        starts = [end - run["seconds"] for end, run in zip(ends, runs, strict=True)]
        span = max(ends) - min(starts) if len(runs) > 1 else runs[0]["seconds"]
    return Timing(seconds, span, sum(run["steps"] for run in runs), runs[0]["final_return"])


def time_peer(line: str) -> Timing:
    script, *arguments = line.split()
    home = ".venv-ppo" if script.startswith(("rltools", "rejax")) else ".venv-peers"
    # RLtools links against Python's own library, which may lie where the loader does not look.
    libraries = [os.environ.get("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR")]
    variables = {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries))}
    python = str(ROOT / home / "bin" / "python")
    seconds, output = timed([python, str(PEERS / script), *arguments], **variables)
    result = json.loads(output.splitlines()[-1])
    return Timing(seconds, max(result["train_s"], 0.005), result["steps"], result.get("score"))


def median_of(timings: Sequence[Timing], field: str) -> float:
    return statistics.median(getattr(timing, field) for timing in timings)
