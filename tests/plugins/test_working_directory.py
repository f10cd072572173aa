"""The working directory supplies named code, and is never read by a command that names none."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import environment

from pgrun.plugins.imports import guarded_path, locate

STRAY = "open(__file__ + '.ran', 'w').close()\nraise ImportError\n"
# Optional imports of torch and others, and libraries that are installed.
STRAYS = ["dill", "optree", "scipy", "cloudpickle", "tensorflow", "msgspec", "yaml", "argparse"]


def run_python(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment()
    )
    assert done.returncode == 0, done.stderr


@pytest.fixture(autouse=True)
def _forget_modules(tmp_path):
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__")):
            del sys.modules[name]


def test_no_command_runs_a_stray_file(train):
    train("experiment=plain updates=1 output_dir=.")
    for name in STRAYS:
        Path(f"{name}.py").write_text(STRAY)
    run_python("-m", "pgrun", "report", ".")
    # One process for the rest, since each would spend its time importing torch.
    lines = ["eval . --episodes 1", "resume . updates=2", "experiment=plain updates=1 plot=false"]
    run_python(
        "-Pc",
        f"from pgrun.cli.main import main; assert not any(main(line.split()) for line in {lines})",
    )
    assert not list(Path().glob("*.ran"))


def test_named_code_imports_its_siblings_whenever_it_likes(train, command):
    Path("my_parts").mkdir()
    for name, text in {
        "my_envs": "import gymnasium, my_first\ngymnasium.register('Mine-v0', 'my_game:Game')",
        "my_first": "",
        "my_game": "import toys\nclass Game(toys.Counter):\n def step(self, action):\n"
        "  from my_parts import late\n  return super().step(action)",
        "my_parts/late": "import importlib\nimportlib.import_module('my_last')",
        "my_last": "",
    }.items():
        Path(f"{name}.py").write_text(text)
    (run,) = train("experiment=plain env=gym env.id=my_envs:Mine-v0 updates=1 output_dir=run")
    command("eval run --trust --episodes 1")
    assert run.status == "finished"


def test_a_launchers_processes_can_find_a_callback(train):
    Path("my_callback.py").write_text(
        "import os, sys\nfrom hydra.experimental.callback import Callback\nclass Check(Callback):\n"
        " def on_run_start(self, **_): open('seen', 'w').write(str(os.getcwd() in sys.path))"
    )
    train("experiment=plain updates=1 +hydra.callbacks.mine._target_=my_callback.Check")
    assert Path("seen").read_text() == "True" and str(Path.cwd()) not in sys.path


def test_installed_modules_come_first_and_the_path_is_put_back(monkeypatch):
    Path("venv").mkdir()
    Path("venv/their_library.py").touch()
    Path("their_library.py").write_text(STRAY)
    Path("my_plugin.py").write_text("import their_library\nclass Net: pass")
    monkeypatch.syspath_prepend(Path("venv").absolute())
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    before = list(sys.path)
    with guarded_path():
        assert locate("my_plugin.Net").__name__ == "Net"
    assert not list(Path().glob("*.ran")) and sys.path == before


def test_a_module_hidden_by_pythons_own_is_named(refusal):
    Path("test.py").write_text("from toys import Counter as Hidden")
    assert "Your test.py has the same name as a module" in refusal("env.id=test:Hidden")


def test_loading_from_an_interactive_python_runs_no_stray_file(train):
    train("experiment=plain updates=1 output_dir=.")
    for name in STRAYS:
        Path(f"{name}.py").write_text(STRAY)
    run_python("-c", "import pgrun; pgrun.load('.')")
    assert not list(Path().glob("*.ran"))
