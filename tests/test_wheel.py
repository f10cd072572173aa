"""The wheel, used away from the checkout and with nothing compiled yet."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from helpers import ROOT, assert_same_run, summary
from packaging.requirements import Requirement


def run(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == 0, done.stderr
    return done


def install_wheel():
    for name in ("pgrun", "conf", "hydra_plugins"):
        shutil.copytree(ROOT / name, f"source/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    run("-c", "from setuptools import build_meta; build_meta.build_wheel('../dist')", cwd="source")
    shutil.unpack_archive(next(Path("dist").glob("*.whl")), "site", "zip")
    return Path("site").absolute()


def test_two_first_runs_train_from_the_wheel_at_once_and_the_next_compiles_nothing():
    site = install_wheel()
    (script,) = next(importlib.metadata.distributions(path=[str(site)])).entry_points
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *libraries])}
    variables.pop("NUMBA_CACHE_DIR", None)

    def pgrun(line):
        # -S leaves out the editable install, which would supply whatever the wheel lacks.
        code = f"from {script.module} import {script.attr}; {script.attr}()"
        return run("-S", "-c", code, *line.split(), env=variables)

    job = "env=cartpole gamma=0.98 plot=false output_dir="
    with ThreadPoolExecutor() as pool:
        first = list(pool.map(pgrun, [f"{job}a", f"{job}b cores=1"]))
    assert all("Compiling" in done.stderr for done in first)
    assert pgrun(f"{job}c").stderr == ""
    assert script.name == "pgrun" and [*site.rglob("*.nbi")]
    assert summary("a")["final_return"] > 400
    assert_same_run("a", "b")
    assert_same_run("a", "c")
    pgrun("report a")
    assert "CartPole-v1" in Path("a/report/report.html").read_text("utf-8")


def test_torch_is_pinned_only_where_that_release_has_a_wheel():
    pin = Requirement((ROOT / "constraints.txt").read_text().splitlines()[-1])
    systems = [("linux", "3.14"), ("linux", "3.15"), ("darwin", "3.14")]
    applies = [pin.marker.evaluate({"sys_platform": s, "python_version": v}) for s, v in systems]
    assert applies == [True, False, False]
