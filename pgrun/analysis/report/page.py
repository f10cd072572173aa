"""The report's HTML page. It holds its own pictures, and loads nothing."""

import base64
from collections.abc import Sequence
from html import escape
from importlib import resources

from pgrun.analysis.report.comparison import Comparison
from pgrun.text import shown_path

# A comparison with its heading, its table's rows and its PNG figures.
Section = tuple[Comparison, str, list[list[str]], list[bytes]]


def html_page(sections: Sequence[Section]) -> str:
    template = resources.files("pgrun.analysis.report").joinpath("page.html").read_text("utf-8")
    return template.replace(
        "<!-- sections -->", "\n".join(_section(*section) for section in sections)
    )


def _section(
    comparison: Comparison, heading: str, rows: list[list[str]], images: list[bytes]
) -> str:
    def row(tag: str, cells: list[str]) -> str:
        texts = range(1, 1 + len(comparison.varied))
        kinds = [' class="text"' if index in texts else "" for index in range(len(cells))]
        return "".join(
            f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in zip(kinds, cells, strict=True)
        )

    body = "\n".join(f"<tr>{row('td', cells)}</tr>" for cells in rows[1:])
    failures = [
        f"{shown_path(history.run.path)} failed: {history.summary.error}"
        for group in comparison.all_groups
        for history in group.histories
        if history.has_failed
    ]
    pictures = [
        f'<img alt="A figure of the results" src="data:image/png;base64,{base64.b64encode(image).decode()}">'
        for image in images
    ]
    return "\n".join([
        f"<h2>{escape(heading)}</h2>",
        f'<p class="verdict">{escape(comparison.verdict() or "")}</p>',
        f"<ul>{''.join(f'<li>{escape(note)}</li>' for note in (*comparison.notes, *failures))}</ul>",
        pictures[0],
        f'<div class="table"><table><thead><tr>{row("th", rows[0])}</tr></thead>',
        f"<tbody>{body}</tbody></table></div>",
        *pictures[1:],
    ])  # fmt: skip
