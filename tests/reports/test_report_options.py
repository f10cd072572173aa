"""A report's options, figures and labels, from the command line and from Python."""

from pathlib import Path

import matplotlib as mpl
import numpy as np
import pytest
from helpers import board_scalars, csv_rows, score_of
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from written_runs import closing_table, column, run_report, write_run

from pgrun.messages import UsageError
from pgrun.reports.labels import short_values
from pgrun.reports.report import report_from_python as report


@pytest.fixture(autouse=True)
def _without_rendering(monkeypatch):
    """It is most of a report's time, and test_report.py covers it."""
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


def write_grid():
    for gamma, lr, level in [(0.9, 0.001, 1), (0.9, 0.2, 4), (0.99, 0.001, 3), (0.99, 0.2, 2)]:
        write_run(f"runs/{gamma}_{lr}", f"gamma={gamma} lr={lr}", 0, [level] * 16)


def add_info(run, name, cells):
    lines = (run / "episodes.csv").read_text().splitlines()
    rows = zip(lines, [f"info/{name}", *cells], strict=True)
    (run / "episodes.csv").write_text("".join(f"{line},{cell}\n" for line, cell in rows))


def curve(made, name="curves"):
    return made.figures[name].axes[0].lines[0].get_data()


def legend(holder):
    box = holder.legends[0] if isinstance(holder, Figure) else holder.get_legend()
    pairs = zip(box.get_texts(), box.legend_handles, strict=True)
    return {text.get_text(): to_hex(line.get_color()) for text, line in pairs}


def test_scores_at_a_chosen_point_window_and_statistic(command):
    for seed, scale in enumerate([1, 1, 1, 5]):
        write_run("runs/a", "lr=0.1", seed, np.arange(1, 81) * scale)
    write_run("runs/short", "lr=0.2", 0, [900] * 8)
    rows, text = run_report(command, "runs --x updates --at 5 --window 2 --statistic mean")
    # Updates 4 and 5 are episodes 25 to 40, and the mean scale is 2.
    assert column(rows, "mean") == [65, 900] and column(rows, "rank") == [1, None]
    assert "the last 2 updates at 5 updates" in text and "No run here reached 5 updates" in text
    points = [row for row in csv_rows("out/curves.csv") if row["rank"]]
    assert column(points, "mean") == pytest.approx([9, 25, 41, 57, 73])


def test_a_window_of_one_shows_every_episode():
    returns = np.random.default_rng(0).normal(size=(3, 300))
    for seed, own in enumerate(returns):
        write_run("runs", "", seed, own)
    x, y = curve(report("runs", window=1, statistic="mean"))
    assert x.tolist() == list(range(1, 301)) and y == pytest.approx(returns.mean(0))


@pytest.mark.parametrize("window", [None, 20])
def test_smoothing_keeps_a_line_straight_and_evens_out_noise(window):
    write_run("line", "", 0, 3.0 * np.arange(1, 401))
    x, y = curve(report("line", window=window))
    assert (x[0], x[-1]) == (1, 400) and y == pytest.approx(3 * x)
    write_run("noise", "", 0, [0, 10] * 200)
    assert curve(report("noise", window=window))[1] == pytest.approx(5, abs=1.5)


def test_where_compares_typed_values(command):
    write_grid()
    rows, text = run_report(command, "runs --where lr=1e-3 --where gamma=.9,0.99")
    assert column(rows, "iqm") == [3, 1] and "CartPole-v1 lr=0.001, ranked" in text
    made = report("runs", where={"gamma": np.float64(0.9), "lr": [0.001, 0.2], "lr_decay": True})
    assert [row["iqm"] for row in made.rows] == [4, 1]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--where gama=1", "Did you mean gamma?"),
        ("--where lr=3", "Choose from 0.001, 0.2."),
        ("--where lr", "such as gamma=0.99"),
        ("--split gama", "Did you mean gamma?"),
        ("--label lr=3 Big", "Choose from"),
        ("--line Rule=high", "a name and a number"),
        ("--at 17", "the longest run has 16 episodes"),
        ("--window 0", "whole number"),
        ("--ylim 2 1", "the lower first"),
    ],
)
def test_a_bad_option_gets_one_line(refusal, options, advice):
    write_grid()
    assert advice in refusal(f"report runs {options}")


def test_a_setting_keeps_its_colour():
    write_grid()
    closing_table()
    whole = report("runs", metric=["return", "entropy"])
    colours = legend(whole.figures["curves"].axes[0])
    low, high = colours["gamma=0.9 lr=0.001"], colours["gamma=0.9 lr=0.2"]
    assert low != high
    assert legend(whole.figures["curves_train_entropy"].axes[0]).items() <= colours.items()
    dots = whole.figures["ranking"].axes[0].collections[-1].get_facecolors()
    assert list(map(to_hex, dots)) == [high, low, high, low]
    for part in (report("runs", where={"lr": 0.2, "gamma": 0.9}), report("runs/0.9_0.2/seed_0")):
        assert legend(part.figures["curves"].axes[0])["all seeds"] == high

    names = {"gamma=0.9": "Near", "lr=0.2": "$Fast$"}
    made = report("runs", split="gamma", line={"Rule": 2.5}, label=names)
    split = made.figures["curves"]
    assert [axes.get_title("left") for axes in split.axes] == ["Near", "gamma=0.99"]
    assert legend(split).items() >= {"lr=0.001": low, "$Fast$": high}.items()
    assert "Rule (2.5)" in legend(split) and split.axes[0].get_ylim() == split.axes[1].get_ylim()
    assert len({text.get_text() for text in made.figures["ranking"].axes[0].get_yticklabels()}) == 4


def test_titles_name_a_changed_limit():
    write_run("usual", "env.max_episode_steps=500", 0, [1] * 4)
    write_run("changed", "env.max_episode_steps=200 +env.kwargs.size=4", 0, [1] * 4)
    assert str(report("usual")).startswith("CartPole-v1, ranked")
    title = report("changed", title="Mine").figures["curves"].axes[0].get_title("left")
    assert title.startswith("Mine\nCartPole-v1 (200-step limit) size=4")


def test_users_metrics_are_tabled_and_plotted_in_their_own_files(command):
    lucky, _ = (write_run("runs", "", seed, [1] * 4) for seed in range(2))
    add_info(lucky, "stockouts", [2, "", 4, ""])
    add_info(lucky, "is_success", ["", 1, 0, 1])
    add_info(lucky, "../up", [7] * 4)
    rows, text = run_report(command, "runs --metric stockouts --metric info/../up --window 4")
    # The seed that never told of success has a rate of 0.
    assert column(rows, "info/stockouts") == [3] and column(rows, "info/is_success") == [0.25]
    assert "25%" in text and len(list(Path("out").glob("curves_info_*.png"))) == 2
    assert column(csv_rows("out/curves_info_stockouts.csv"), "iqm")[:3] == [2, 3, 4]


def test_tables_fit_a_terminal_and_have_no_empty_column():
    for index in range(2):
        wrapper = f"{{_target_:my_project.wrappers.shaping.Bonus,scale:{index},kind:potential}}"
        line = f"env.wrappers=[{wrapper}] +env.kwargs.file=/data/{'long/' * 9}{index}.csv"
        run = write_run(f"runs/{index}", line, 0, [index] * 4)
        for name in range(6):
            add_info(run, f"{'unmet_demand_' * 5}{name}", [name] * 4)
    text = closing_table()[1]
    assert max(map(len, text.splitlines())) <= 100
    assert " Bonus(scale=1)" in text and " 1.csv " in text and "demand_5" in text
    assert not any(name in text for name in ("failed", "interval", "steps to", "P(best"))


def test_the_settings_of_the_only_critic_take_no_column():
    write_run("runs/a", "baseline=none", 0, [1] * 4)
    write_run("runs/b", "baseline=value critic.lr=0.5", 0, [2] * 4)
    rows, text = closing_table()
    assert "critic.lr" not in text and len(rows) == 2
    assert "<li>critic.lr=0.5</li>" in report("runs")._repr_html_()
    write_run("runs/c", "baseline=value critic.lr=0.25", 0, [3] * 4)
    assert "critic.lr=0.25" in closing_table()[1]


@pytest.mark.parametrize(
    "values",
    [
        ["first_package.networks.Net", "other_package.networks.Net"],
        [0.1234567, 0.1234568],
        [1, "1"],
        [f"{'a' * 40}{first}{'b' * 40}{second}{'c' * 40}" for first in "xy" for second in "xy"],
    ],
)
def test_short_labels_stay_distinct(values):
    labels = short_values(values)
    assert len(set(labels)) == len(values) and max(map(len, labels)) <= 32


def test_the_page_shows_the_commands_and_shared_settings(command):
    write_grid()
    Path("runs/.pgrun-command").write_text("pgrun -m lr=0.001,0.2")
    command("report runs --where gamma=0.9 --title", "<b>A title")
    page = Path("runs/report/report.html").read_text()
    assert "pgrun -m lr=0.001,0.2\npgrun report runs --where gamma=0.9 --title" in page
    assert "<li>gamma=0.9</li>" in page and "<li>lr=" not in page and "<b>" not in page


def test_training_records_its_command_without_secrets(train):
    Path("mine").mkdir()
    train(
        "-m --config-dir mine lr=0.1,0.2 updates=1 cores=1 +hydra.job.env_set.KEY=secret output_dir=runs"
    )
    expected = "pgrun -m --config-dir mine plot=false lr=0.1,0.2 updates=1 cores=1"
    assert Path("runs/.pgrun-command").read_text() == expected


def test_a_report_from_python_leaves_matplotlib_and_the_disk_alone(train):
    runs = train("num_seeds=2 episodes=16 output_dir=runs")
    before = dict.copy(mpl.rcParams), sorted(Path().rglob("*"))
    made = report(runs)
    assert (dict.copy(mpl.rcParams), sorted(Path().rglob("*"))) == before
    assert made.rows[0]["iqm"] == pytest.approx(np.mean([run.final_return for run in runs]))
    html = made._repr_html_()
    assert html.count("<img") == len(made.figures) == 2 and "pgrun report runs<" in html
    assert all(figure.canvas.manager is None for figure in made.figures.values())
    assert report(runs[0], output="out").rows[0]["seeds"] == 1 and Path("out/curves.pdf").exists()
    for arguments, options in [([], {}), (3, {}), (runs, {"windw": 1}), (runs, {"x": "time"})]:
        with pytest.raises(UsageError):
            report(arguments, **options)


def test_tensorboard_opens_on_the_return_even_after_a_resume(train, command):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train("episodes=120 eval_every=40 output_dir=run")
    command("resume run episodes=160")
    first = min(EventAccumulator("run").Reload().Tags()["scalars"])
    returns = column(csv_rows("run/episodes.csv"), "episode_return")
    lengths = [int(row["episode_length"]) for row in csv_rows("run/episodes.csv")]
    ends = map(int, column(csv_rows("run/updates.csv"), "episode"))
    assert first == "Return/final_return"
    assert [value for _, value in board_scalars("run", first)] == pytest.approx(
        [score_of(returns[:end], lengths[:end]) for end in ends]
    )
