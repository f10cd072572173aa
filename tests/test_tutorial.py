"""The tutorial's own environment works as it is printed."""

import re
from pathlib import Path

from helpers import ROOT


def test_the_tutorials_environment_learns_with_the_tutorials_command(train):
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (arguments,) = re.findall(r"^pgrun (env.id=.*)", page, re.MULTILINE)
    Path("thermostat.py").write_text(code)

    (run,) = train(re.sub(r"\bepisodes=\d+", "episodes=240", arguments))

    returns = run.episode_log["episode_return"]
    assert (run.status, run.steps) == ("finished", 240 * 30)
    assert returns[:24].mean() < -50 and returns[-24:].mean() > -30
