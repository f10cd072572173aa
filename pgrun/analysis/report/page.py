"""The report's HTML page. It holds its own pictures, and loads nothing."""

import base64
from collections.abc import Sequence
from html import escape
from importlib import resources

from pgrun.analysis.report.comparison import Comparison
from pgrun.analysis.report.rows import table_rows
from pgrun.text import shown_path


def html_page(comparisons: Sequence[Comparison], images: Sequence[list[bytes]]) -> str:
    """`images` holds each comparison's PNG figures."""
    template = resources.files("pgrun.analysis.report").joinpath("page.html").read_text("utf-8")
    return template.replace("<!-- sections -->", "\n".join(map(_section, comparisons, images)))


def _section(comparison: Comparison, images: list[bytes]) -> str:
    def row(tag: str, cells: list[str]) -> str:
        texts = range(1, 1 + len(comparison.varied))
        kinds = [' class="text"' if index in texts else "" for index in range(len(cells))]
        return "".join(
            f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in zip(kinds, cells, strict=True)
        )

    rows = table_rows(comparison)
    body = "\n".join(f"<tr>{row('td', cells)}</tr>" for cells in rows[1:])
    failures = [
        f"{shown_path(history.run.path)} failed: {history.summary.error}"
        for group in comparison.all_groups
        for history in group.histories
        if history.has_failed
    ]
    notes = [*comparison.left_out(), *comparison.notes, *failures]
    if best := comparison.best_run():
        notes.insert(0, f"Best run: {shown_path(best)}")
    pictures = [
        f'<img alt="A figure of the results" src="data:image/png;base64,{base64.b64encode(image).decode()}">'
        for image in images
    ]
    return "\n".join([
        f"<h2>{escape(comparison.heading)}</h2>",
        f'<p class="verdict">{escape(comparison.verdict() or "")}</p>',
        f"<ul>{''.join(f'<li>{escape(note)}</li>' for note in notes)}</ul>",
        pictures[0],
        f'<div class="table"><table><thead><tr>{row("th", rows[0])}</tr></thead>',
        f"<tbody>{body}</tbody></table></div>",
        *pictures[1:],
    ])  # fmt: skip
