"""The ranked table that ends a sweep, and `pgrun report`."""

from collections.abc import Sequence
from pathlib import Path

from pgrun.analysis.report.board import write_seed_bands
from pgrun.analysis.report.comparison import Comparison, compare
from pgrun.analysis.report.curves import EPISODE_METRICS, RETURN, History
from pgrun.analysis.report.rows import Panel, curves_csv, results_csv, terminal_text
from pgrun.errors import UsageError, suggest
from pgrun.store.directory import existing, find_runs
from pgrun.store.files import writing
from pgrun.store.links import refuse_linked_folder
from pgrun.store.results import write_result
from pgrun.store.run import Run
from pgrun.text import shown_path, typed_path

_MOST_PANELS = 12


def _panels(comparisons: Sequence[Comparison], metric: str) -> list[Panel]:
    return [
        (c, {place: band for place, g in enumerate(c.groups) if (band := g.band(metric, c.axis))})
        for c in comparisons
    ]


def sum_up(root: Path, runs: Sequence[Run], plot: bool) -> str:
    """Write a sweep's results, and give the text to print."""
    histories = [History(run) for run in runs]
    comparisons = compare(histories)
    write_result(root / "results.csv", results_csv(comparisons))
    write_seed_bands(histories)
    if plot:
        from pgrun.analysis.report import figures

        with figures.styled():
            figure = figures.curves_figure(_panels(comparisons[:_MOST_PANELS], RETURN), RETURN)
            write_result(root / "returns.png", figures.rendered(figure, "png"))
    return "".join(map(terminal_text, comparisons))


def advice_on_choosing(root: Path) -> str:
    """Which of the runs under `root` to name, for a command that takes only one."""
    runs = find_runs(root)
    comparisons = compare([History(run) for run in runs])
    winners = [(c, shown_path(path)) for c in comparisons if (path := c.best_run())]
    if len(winners) == 1:
        return f"Name one. The best is {winners[0][1]}"
    if winners:
        ranking, best = winners[0]
        return f"Name one. On {ranking.title} at {ranking.scored_at}, the best is {best}"
    seeds = (group.best_seed() for comparison in comparisons for group in comparison.groups)
    example = next((seed.run for seed in seeds if seed), runs[0])
    return f"They cannot be ranked, so name one, such as {shown_path(example.path)}"


def report(
    directories: Sequence[str],
    metric: str,
    x: str | None,
    best_over: str | None,
    output: str | None,
) -> None:
    from pgrun.analysis.report import figures
    from pgrun.analysis.report.page import html_page

    roots = [existing(name) for name in directories]
    runs = {run.path: run for root in roots for run in find_runs(root)}
    histories = [History(run) for run in runs.values()]
    if all(history.problem for history in histories):
        raise UsageError(histories[0].problem)
    # Scored first, so that an updates.csv which only the curves need cannot cost a run its score.
    comparisons = compare(histories, x, best_over)
    metric = _known_metric(metric, histories)
    panels = _panels(comparisons, metric)

    files = {"results.csv": results_csv(comparisons), "curves.csv": curves_csv(panels, metric)}
    pictures: list[list[bytes]] = []
    with figures.styled():
        for index, panel in enumerate(panels, 1):
            drawn = {
                "curves": figures.curves_figure([panel], metric),
                "ranking": figures.ranking_figure(panel[0]) if panel[0].has_episodes else None,
                "heat_map": figures.heat_map(panel[0]),
            }
            pictures.append([])
            for name, figure in drawn.items():
                if figure:
                    stem = name if index == 1 else f"{name}_{index}"
                    files[f"{stem}.png"] = figures.rendered(figure, "png")
                    figure.set_layout_engine("none")  # keep the layout just worked out
                    files[f"{stem}.pdf"] = figures.rendered(figure, "pdf")
                    pictures[-1].append(files[f"{stem}.png"])
    files["report.html"] = html_page(comparisons, pictures).encode()

    folder = typed_path(output) if output else roots[0] / "report"
    if not output:
        refuse_linked_folder(folder)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    written = {name: write_result(folder / name, content) for name, content in files.items()}
    print("".join(map(terminal_text, comparisons)))
    print(f"Report       {shown_path(written['report.html'])}")


def _known_metric(name: str, histories: Sequence[History]) -> str:
    """The full tag. Its last part, or its column in episodes.csv, will do as well."""
    known: dict[str, str] = {column: tag for tag, column in EPISODE_METRICS.items()}
    known |= {alias: tag for tag in EPISODE_METRICS for alias in (tag, tag.partition("/")[2])}
    for history in histories:
        if name in known:
            break
        known = {
            alias: tag for tag in history.metrics() for alias in (tag, tag.partition("/")[2])
        } | known
    if name not in known:
        if all(history.problem for history in histories):
            raise UsageError(histories[0].problem)
        raise UsageError(f"These runs log no metric {name}. {suggest(name, set(known.values()))}")
    return known[name]
