"""The cache of compiled code never serves a function that has been edited."""

from pathlib import Path

from helpers import python, shell

from pgrun.kernels.link import kernel


def compiled(source):
    Path("edited.py").write_text(source)
    exec(compile(source, "edited.py", "exec"), scope := {"__name__": "edited"})
    return kernel(scope["f"])


def test_swapping_two_parameters_names_recompiles():
    source = "def less({}, {}): return {} - {}\ndef f(x): return less(a=x, b=1)"
    assert compiled(source.format(*"abab"))(5) == 4
    assert compiled(source.format(*"baba"))(5) == -4


def test_another_librarys_function_of_the_same_name_recompiles():
    source = "from {} import floor\ndef f(x): return floor(x)"
    assert [type(compiled(source.format(name))(2.5)) for name in ("math", "numpy")] == [int, float]


def test_a_new_numba_recompiles():
    code = """
import numba
numba.__version__ += {!r}
from pgrun.kernels import link, randomness
print(link.kernel(randomness.normal).py_func.__qualname__)
"""
    assert python(code.format("")) != python(code.format(".post1"))


def test_numba_switched_off_gets_one_line():
    done = shell("episodes=8", env={"NUMBA_DISABLE_JIT": "1"})
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "env.compiled" in done.stderr
