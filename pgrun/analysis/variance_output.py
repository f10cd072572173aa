"""The table, CSV file and figure of `pgrun variance`."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from pgrun.analysis.report.figures import COLOURS, rendered, styled
from pgrun.analysis.saved import Saved
from pgrun.store.results import write_result
from pgrun.text import csv_bytes, shown_path, table

Estimate = tuple[float, float, float]  # a value and its 95% interval

_MEASURES = {
    "variance": "Variance, summed over parameters",
    "signal_to_noise": "Signal to noise: |mean|² / variance",
    "agreement": "Cosine with the unbiased gradient",
}


@dataclasses.dataclass(frozen=True)
class Noise:
    returns: str
    baseline: str
    variance: Estimate
    signal_to_noise: Estimate
    agreement: Estimate


def show_noise(saved: Saved, results: Sequence[Noise], batches: int, batch_size: int) -> None:
    settings, folder = saved.run.settings, saved.run.path
    title = (
        f"{settings.env.id}, gamma={settings.gamma:g}, "
        f"the policy after {saved.snapshot.episodes:,} episodes: "
        f"{batches} gradients of {batch_size} episodes each"
    )
    columns = [f"{name}{part}" for name in _MEASURES for part in ("", "_low", "_high")]
    rows = [[r.returns, r.baseline, *r.variance, *r.signal_to_noise, *r.agreement] for r in results]
    write_result(folder / "variance.csv", csv_bytes([["returns", "baseline", *columns], *rows]))
    with styled():
        write_result(folder / "variance.png", rendered(_figure(title, results), "png"))

    def cell(estimate: Estimate, form: str) -> str:
        if np.isnan(estimate[0]):
            return "too noisy to tell"
        return "{} ({} to {})".format(*(format(value, form) for value in estimate))

    lines = [["returns", "baseline", "variance", "relative", "signal to noise", "agreement"]]
    for r in results:
        relative = (
            f"{r.variance[0] / results[0].variance[0]:.3g}" if results[0].variance[0] else "-"
        )
        lines.append(
            [
                r.returns,
                r.baseline,
                cell(r.variance, ".3g"),
                relative,
                cell(r.signal_to_noise, ".3g"),
                cell(r.agreement, ".2f"),
            ]
        )
    print(f"{title}\n{table(lines, 2)}")
    print(
        "In brackets: 95% intervals. Agreement is the cosine similarity with the unbiased mean gradient."
    )
    if max(r.signal_to_noise[1] for r in results) == 0:
        print(
            "No gradient stands out from the noise here. Try an earlier --checkpoint, or more --batches."
        )
    print(f"Saved {shown_path(folder / 'variance.png')} and variance.csv")


def _figure(title: str, results: Sequence[Noise]) -> Figure:
    figure = Figure((12, 1.4 + 0.26 * len(results)))
    figure.suptitle(f"{title}, with 95% intervals", fontsize=11)
    kinds = list(dict.fromkeys(result.returns for result in results))
    colours = [COLOURS[kinds.index(result.returns)] for result in results]
    rows = np.arange(len(results))
    panels = figure.subplots(1, len(_MEASURES), sharey=True)
    for axes, (name, label) in zip(panels, _MEASURES.items(), strict=True):
        values, lows, highs = np.array([getattr(result, name) for result in results]).T
        axes.hlines(rows, lows, highs, colors=colours)
        axes.scatter(values, rows, c=colours, s=22)
        axes.set_xlabel(label)
        if name != "agreement" and values.min() > 0 and values.max() > 20 * values.min():
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.xaxis.set_minor_formatter(NullFormatter())
    panels[0].set_yticks(rows, [f"{r.returns}, {r.baseline}"[:60] for r in results], fontsize=9)
    panels[0].invert_yaxis()
    return figure
