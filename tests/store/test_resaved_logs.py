"""A log that a spreadsheet saved again reads as it did, or is refused with the reason."""

from pathlib import Path

import pytest
from written_runs import closing_table, write_run

from pgrun.messages import UsageError
from pgrun.store.tables import read_table

HEAD = "episode,steps,episode_return,episode_length\n"
ROWS = ["1,200,-1234.5,200\n", "2,1200,0.125,1000\n", "3,1400,1500,200\n"]
CLEAN = HEAD + "".join(ROWS)
SEMICOLONS = CLEAN.replace(",", ";")
COMMAS = SEMICOLONS.replace(".", ",")
SAME = {
    "sorted": HEAD + "".join(ROWS[::-1]),
    "copied rows": CLEAN + CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": COMMAS,
    "quoted decimal commas": CLEAN.replace("-1234.5", '"-1234,5"').replace("0.125", '"0,125"'),
    "thousands commas": CLEAN.replace("-1234.5", '"-1,234.5"').replace("1200", '"1,200"'),
    "thousands points": COMMAS.replace("1234", "1.234").replace("1500", "1.500"),
    "thousands spaces": COMMAS.replace("1234", "1\N{NO-BREAK SPACE}234"),
    "exponents": CLEAN.replace("1500", "1.5E+03"),
    "added columns": "".join(f"note,{line},\n" for line in CLEAN.splitlines()),
    "title, blanks and total": f"My run\n\n{CLEAN},,,\nMean,,88.5,\n",
    "names as words": CLEAN.replace("episode_return", "Episode Return "),
}
REFUSED = {
    "episode 2 is missing": HEAD + ROWS[0] + ROWS[2],
    "two rows for episode 3 differ": CLEAN + "3,1400,7,200\n",
    "steps do not rise": CLEAN.replace("1400", "1100"),
    "line 3 is '#N/A'": CLEAN.replace("0.125", "#N/A"),
    "line 3 is 'nan'": CLEAN.replace("0.125", "nan"),
    "line 3 has no episode_return": CLEAN.replace("0.125", ""),
    "line 2 has more cells": CLEAN.replace(".", ","),
    "may mean 1.5 or 1500": HEAD.replace(",", ";") + "1;200;1.500;200\n",
    "two columns are named steps": CLEAN.replace("episode_length", "steps"),
}


def read(text, name="episodes.csv", encoding="utf-8"):
    Path(name).write_text(text, encoding)
    return {name: values.tolist() for name, values in read_table(Path(name)).items()}


@pytest.mark.parametrize("form", SAME)
def test_it_reads_the_same(form):
    assert read(SAME[form]) == read(CLEAN)
    assert read(CLEAN)["episode_return"] == [-1234.5, 0.125, 1500]


@pytest.mark.parametrize("reason", REFUSED)
def test_it_is_refused_with_the_reason(reason):
    with pytest.raises(UsageError, match=reason):
        read(REFUSED[reason])


def test_another_encoding_is_named():
    with pytest.raises(UsageError, match="UTF-8"):
        read(CLEAN, encoding="utf-16")


def test_updates_keep_their_metrics_and_empty_cells():
    table = read("update;episode;steps;eval/Return;x\n2;16;90;1,5;a\n1;8;40;;b\n", "updates.csv")
    assert table["episode"] == [8, 16] and str(table["eval/Return"]) == "[nan, 1.5]"


def test_the_ranking_stands():
    write_run("runs/a", "lr=0.1", 0, [0.5] * 100 + [80.5] * 100)
    write_run("runs/b", "lr=0.2", 0, [30.5] * 200)
    before = closing_table()
    for path in Path("runs").rglob("episodes.csv"):
        header, *rows = path.read_text().replace(",", ";").replace(".", ",").splitlines(True)
        path.write_text(header + "".join(reversed(rows)))
    assert closing_table() == before
