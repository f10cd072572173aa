"""The report's HTML page. It holds its own pictures, and loads nothing."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources
from typing import NamedTuple

from pgrun.reports.labels import in_full
from pgrun.reports.ranking import Comparison
from pgrun.reports.tables import table_of
from pgrun.text import shown_path


class Picture(NamedTuple):
    name: str
    png: bytes


class Section(NamedTuple):
    comparison: Comparison
    curves: list[Picture]  # above its table
    scores: list[Picture]  # below it


def whole_page(sections: Sequence[Section], commands: Sequence[str], title: str | None) -> str:
    template = resources.files("pgrun.reports").joinpath("page.html").read_text("utf-8")
    parts = [_commands(commands), *(_section(section, is_open=True) for section in sections)]
    template = template.replace("<!-- title -->", escape(title or "pgrun report"))
    return template.replace("<!-- sections -->", "\n".join(parts))


def notebook_cell(sections: Sequence[Section], commands: Sequence[str]) -> str:
    """With no style sheet, which would restyle the whole notebook."""
    parts = [*(_section(section, is_open=False) for section in sections), _commands(commands)]
    # These classes keep MathJax from reading a $ in a setting as maths.
    return '<div class="tex2jax_ignore mathjax_ignore">' + "\n".join(parts) + "</div>"


def _commands(commands: Sequence[str]) -> str:
    return "<pre>" + escape("\n".join(commands)) + "</pre>"


def _items(texts: Iterable[str]) -> str:
    return "".join(f"<li>{escape(text)}</li>" for text in texts)


def _image(picture: Picture) -> str:
    source = f"data:image/png;base64,{base64.b64encode(picture.png).decode()}"
    return f'<img alt="{escape(picture.name)}" style="max-width: 100%" src="{source}">'


def _table(comparison: Comparison) -> str:
    (head, *rows), text_columns = table_of(comparison, comparison.groups, comparison.info_metrics)

    def row(tag: str, cells: list[str]) -> str:
        kinds = [' class="text"' * (index < text_columns) for index in range(len(cells))]
        pairs = zip(kinds, cells, strict=True)
        return "".join(f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in pairs)

    body = "\n".join(f"<tr>{row('td', cells)}</tr>" for cells in rows)
    return (
        f'<div class="table"><table><thead><tr>{row("th", head)}</tr></thead>'
        f"<tbody>{body}</tbody></table></div>"
    )


def _shared_settings(comparison: Comparison) -> list[str]:
    """Those that have a value and an effect."""
    runs = [group.histories[0].run.settings for group in comparison.all_groups]
    unused = set.intersection(*(settings.unused for settings in runs))
    critics = [g.all_values for g in comparison.all_groups if g.all_values["baseline"] == "value"]
    unlisted = set(comparison.all_varied) - set(comparison.varied)
    shared = comparison.shared | {key: values[key] for values in critics for key in unlisted}
    return [
        f"{key}={in_full(value)}"
        for key, value in sorted(shared.items())
        if value not in (None, []) and key.partition(".")[0] not in unused
    ]


def _abbreviations(comparison: Comparison) -> list[str]:
    pairs = {
        (comparison.labels.value(key, value), in_full(value)): None
        for group in comparison.groups
        for key, value in group.values.items()
    }
    return [f"{short} stands for {full}" for short, full in pairs if short != full]


def _section(section: Section, is_open: bool) -> str:
    comparison = section.comparison
    failures = [
        f"{shown_path(history.run.path)} failed: {history.summary.error}"
        for group in comparison.all_groups
        for history in group.histories
        if history.has_failed
    ]
    notes = [*comparison.left_out(), *comparison.notes, *failures, *_abbreviations(comparison)]
    if best := comparison.best_run():
        notes.insert(0, f"Best run: {shown_path(best)}")
    return "\n".join([
        f"<h2>{escape(comparison.heading)}</h2>",
        f'<p class="verdict">{escape(comparison.verdict() or "")}</p>',
        f"<ul>{_items(notes)}</ul>",
        *map(_image, section.curves),
        _table(comparison),
        *map(_image, section.scores),
        f"<details{' open' * is_open}><summary>Shared settings</summary>",
        f'<ul class="settings">{_items(_shared_settings(comparison))}</ul></details>',
    ])  # fmt: skip
