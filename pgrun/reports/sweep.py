"""The ranked table that ends a sweep, and `pgrun report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pgrun.reports.board import write_seed_bands
from pgrun.reports.history import RETURN, History
from pgrun.reports.options import Options, checked_options
from pgrun.reports.panels import MOST_PANELS, Names, whole_panel
from pgrun.reports.ranking import Comparison, compare
from pgrun.reports.tables import results_csv, terminal_text
from pgrun.store.directory import existing, find_runs
from pgrun.store.files import refuse_linked_folder
from pgrun.store.results import write_result
from pgrun.store.run import Run
from pgrun.text import shown_path

# Matplotlib is imported only where a figure is drawn, since a sweep with plot=false needs none.


def sum_up(root: Path, runs: Sequence[Run], plot: bool) -> str:
    """Write a sweep's results, and give the text to print."""
    histories = [History(run) for run in runs]
    comparisons = compare(histories, Options())
    write_result(root / "results.csv", results_csv(comparisons))
    write_seed_bands(histories)
    if plot:
        write_result(root / "returns.png", _returns_picture(comparisons))
    return "".join(map(terminal_text, comparisons))


def _returns_picture(comparisons: Sequence[Comparison]) -> bytes:
    from pgrun.reports import figures
    from pgrun.reports.curve_figure import stacked_figure
    from pgrun.reports.palette import palettes

    experiments = [group.all_values for comparison in comparisons for group in comparison.groups]
    look = figures.Look(Options(), palettes(experiments), Names(Options(), []), [RETURN])
    panels = [whole_panel(comparison, RETURN) for comparison in comparisons[:MOST_PANELS]]
    with figures.styled():
        return figures.rendered(stacked_figure(panels, look), "png")


def advice_on_choosing(root: Path) -> str:
    """Which of the runs under `root` to name, for a command that takes only one."""
    runs = find_runs(root)
    comparisons = compare([History(run) for run in runs], Options())
    winners = [(c, shown_path(path)) for c in comparisons if (path := c.best_run())]
    if len(winners) == 1:
        return f"Name one. The best is {winners[0][1]}"
    if winners:
        ranking, best = winners[0]
        return f"Name one. On {ranking.title} at {ranking.scored_at}, the best is {best}"
    seeds = (group.best_seed() for comparison in comparisons for group in comparison.groups)
    example = next((seed.run for seed in seeds if seed), runs[0])
    return f"They cannot be ranked, so name one, such as {shown_path(example.path)}"


def report(directories: Sequence[str], **typed: Any) -> None:
    from pgrun.reports.report import Report

    options = checked_options(typed)
    roots = [existing(name) for name in directories]
    made = Report(roots, options)
    if not options.output:
        refuse_linked_folder(roots[0] / "report")
    page = made.save(options.output or roots[0] / "report")
    print(f"\n{made}\n\nReport       {shown_path(page)}")
