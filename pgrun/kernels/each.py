"""Apply a function written for one run, or one episode, to a whole population.

The population's steps lie end to end, ordered by run, then episode, then time. A function's
annotations say which part of each argument it gets, so it never sees another run's numbers:

    @each_episode
    def scaled(rewards: PerStep, factor: PerRun[float], out: PerStep) -> None: ...

    result = scaled(layout, rewards, factors)

Other arguments pass whole, and a NamedTuple is cut field by field. A last argument named `out` is
made for the caller, with a float32 for each step, and returned.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np

from pgrun.kernels.link import Function, kernel
from pgrun.kernels.replay import call

Item = TypeVar("Item")
PerStep = Annotated[np.ndarray, "[_steps]"]
PerEpisode = Annotated[Item, "[_episodes]"]  # under each_episode, that episode's entry
PerRun = Annotated[Item, "[_run]"]

# Underscores keep these names apart from a function's own arguments.
_EACH_RUN = """
def {name}(_lengths, _counts, {arguments}):
    _episode = _step = 0
    for _run in range(len(_counts)):
        _episodes, _first = slice(_episode, _episode + _counts[_run]), _step
        for _length in _lengths[_episodes]:
            _step += _length
        _steps, _episode = slice(_first, _step), _episode + _counts[_run]
        if _counts[_run]:
            function({parts})
"""
_EACH_EPISODE = """
def {name}(_lengths, _counts, {arguments}):
    _episodes = _step = 0
    for _run in range(len(_counts)):
        for _ in range(_counts[_run]):
            _steps = slice(_step, _step + _lengths[_episodes])
            function({parts})
            _episodes, _step = _episodes + 1, _step + _lengths[_episodes]
"""


class Layout(NamedTuple):
    """Which steps belong to which episode and run. A run with no episodes is passed over."""

    lengths: np.ndarray  # [episodes]: the steps in each
    counts: np.ndarray  # [runs]: the episodes of each

    @classmethod
    def of_runs(cls, steps: np.ndarray) -> "Layout":
        """So many steps for each run, as one episode."""
        return cls(steps[steps.nonzero()], np.sign(steps))

    @classmethod
    def of_steps(cls, steps: int) -> "Layout":
        """One run, with so many steps as one episode."""
        return cls.of_runs(np.array([steps]))

    @classmethod
    def of_episodes(cls, lengths: np.ndarray) -> "Layout":
        """One run, with those of these episodes that have any steps."""
        return cls(lengths[lengths > 0], np.array([np.count_nonzero(lengths)]))

    @classmethod
    def no_steps(cls, runs: int) -> "Layout":
        """An empty episode for each run, so that none is passed over."""
        return cls(np.zeros(runs, np.int64), np.ones(runs, np.int64))

    @property
    def runs(self) -> np.ndarray:
        """[episodes]: the run that each belongs to."""
        return np.arange(len(self.counts)).repeat(self.counts)

    @property
    def first_steps(self) -> np.ndarray:
        """[episodes]: where each starts."""
        return self.lengths.cumsum() - self.lengths

    @property
    def places(self) -> np.ndarray:
        """[steps]: the number of each among its run's, from 0."""
        steps = self.steps
        return np.arange(steps.sum()) - (steps.cumsum() - steps).repeat(steps)

    def rows_from(self, starts: np.ndarray) -> np.ndarray:
        """[steps]: where each lies in another batch, in which these episodes begin at `starts`."""
        offsets = (starts - self.first_steps).repeat(self.lengths)
        return offsets + np.arange(len(offsets))

    @property
    def steps(self) -> np.ndarray:
        """[runs]: how many steps each has."""
        if len(self.counts) == 1 == len(self.lengths):  # far quicker, in a loop over minibatches
            return self.lengths
        return np.bincount(self.runs, self.lengths, len(self.counts)).astype(np.int64)


class ForEach:
    """Writes the loop around `function` when first called. `replace` is as in `kernel`."""

    def __init__(self, loop: str, function: Function, **replace: Any) -> None:
        self._loop, self.function, self._replace = loop, function, replace
        self._makes_out = "out" in function.__annotations__
        self._call: Function | None = None

    def __call__(self, layout: Layout, *arguments: Any) -> Any:
        """Returns the last argument. With an `out`, the first must have a row for each step."""
        if self._makes_out:
            arguments += (np.empty(len(arguments[0]), np.float32),)
        self._call = self._call or self._link(arguments)
        self._call(*layout, *arguments)
        return arguments[-1]

    def _link(self, arguments: tuple[Any, ...]) -> Function:
        """A NamedTuple crosses into the kernel as its fields, which Numba takes far faster."""
        scope: dict[str, Any] = {"function": self.function, "__name__": self.function.__module__}
        parameters = inspect.signature(self.function).parameters
        names, parts, spread = [], [], []
        for (name, parameter), value in zip(parameters.items(), arguments, strict=True):
            if hasattr(value, "_fields"):
                scope[type(value).__name__] = type(value)
                fields = [f"{name}_{field}" for field in value._fields]
                cut_fields = map(str.__add__, fields, _cuts_of(value.__class__))
                names += fields
                parts.append(f"{type(value).__name__}({', '.join(cut_fields)})")
                spread.append(f"*{name}")
            else:
                names.append(name)
                parts.append(name + _cut(parameter.annotation))
                spread.append(name)
        name = self.function.__name__
        source = self._loop.format(name=name, arguments=", ".join(names), parts=", ".join(parts))
        exec(compile(source, __file__, "exec"), scope)
        compiled = kernel(scope[name], **self._replace)
        spreading = (
            f"lambda _a, _b, {', '.join(parameters)}: _call(_kernel, _a, _b, {', '.join(spread)})"
        )
        return eval(spreading, {"_call": call, "_kernel": compiled})


each_run: Callable[..., ForEach] = functools.partial(ForEach, _EACH_RUN)
each_episode: Callable[..., ForEach] = functools.partial(ForEach, _EACH_EPISODE)


def _cut(annotation: Any) -> str:
    return "".join(getattr(annotation, "__metadata__", ()))


def take(arrays: Any, steps: np.ndarray, episodes: np.ndarray | None = None) -> Any:
    """A NamedTuple with only these rows of its PerStep and PerEpisode fields."""
    rows = {"[_steps]": steps, "[_episodes]": episodes}
    fields = list(arrays)
    for index, cut in enumerate(_cuts_of(arrays.__class__)):
        if (chosen := rows.get(cut)) is not None:
            array = fields[index]
            if array.size or array.ndim == 1:
                fields[index] = array.take(chosen, 0)
            else:  # it has no columns, but `take` would still visit each row
                fields[index] = np.empty((len(chosen), array.shape[1]), array.dtype)
    return arrays._make(fields)


@functools.cache
def _cuts_of(kind: Any) -> list[str]:
    return [_cut(annotation) for annotation in kind.__annotations__.values()]


@each_run
def add_rows(table: PerStep, sums: PerRun) -> None:
    for row in table:
        for column in range(len(sums)):
            sums[column] += row[column]
