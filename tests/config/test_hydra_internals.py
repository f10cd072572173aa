"""One light file holds every private name of Hydra, OmegaConf and Optuna."""

import re

from helpers import ROOT, python

from pgrun.config.hydra_internals import ConfigLoaderImpl, file_config_source

BASES = (ConfigLoaderImpl, file_config_source.FileConfigSource)


def test_no_other_file_uses_a_private_name():
    inherited = {name for base in BASES for name in dir(base)}
    for path in (
        *ROOT.glob("pgrun/c[lo]*/*.py"),
        *ROOT.glob("pgrun/runner/*.py"),
        *ROOT.glob("hydra_plugins/*/*.py"),
    ):
        text = path.read_text()
        own = re.findall(r"(?:def |self\.(?=[\w., ]+(?::.*)? = ))(_\w+)", text)
        used = re.findall(r"(?:[.\"]|def |import |[(,] ?(?=\w+=))(_[a-z]\w*[a-z])\b", text)
        assert path.stem == "hydra_internals" or set(used) <= set(own) - inherited, path


def test_other_hydra_programs_import_nothing_heavy():
    code = "import sys, hydra.core.plugins as p; p.Plugins.instance(); print(*sys.modules)"
    loaded = set(python(code).split())
    assert "pgrun.config.hydra_internals" in loaded
    assert not loaded & {"torch", "numba", "gymnasium", "msgspec", "pgrun.config.compose"}
