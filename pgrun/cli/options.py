"""Each command's options and help."""

import argparse
from importlib import resources
from typing import Any, NoReturn

from pgrun.messages import UsageError
from pgrun.version import VERSION

_HELP = """\
pgrun trains policies with REINFORCE, many seeds at a time.

Examples
  pgrun env=cartpole gamma=0.98                   train one run
  pgrun experiment=textbook num_seeds=64          the same experiment on seeds 0..63
  pgrun -m gamma=0.9,0.98 baseline=none,value     a sweep, ending in a ranked table
  pgrun env.id=my_envs:Maze +env.kwargs.size=5
  tensorboard --logdir outputs                    look at the curves

Commands (each has its own --help)
{commands}

Choices (an experiment is a recipe: a named set of settings)
{choices}
  returns     total, to_go, discounted_to_go
  optimizer   adam, sgd
  update      batch, per_step, natural (TRPO; natural.*), clipped (PPO; clipped.*)
  device      auto, cpu, cuda, cuda:N

Other settings (docs/settings.md explains them all)
  learning    gamma, lr, episodes_per_update or steps_per_update, shared_start, group_size, critic.*
  extras      entropy_bonus, normalize_advantages, normalize_observations, clip_grad_norm, lr_decay,
              split_long_batches, action_scale_lr, table_decay, schedule.KEY=[a,b]
  start       init.from=DIR begins with a saved policy
  budget      episodes, steps or updates; stop_at; eval_every
  running     seed, num_seeds, cores, plot, output_dir

Options
  -m, --multirun        sweep over lists, range(...) and glob(...)
  --config-dir DIR      look for your own env/, net/, baseline/ and experiment/ files there first
  --config-name NAME    start from your own top-level config file
  --cfg job             print the settings in effect and stop (also: hydra, all)
  --resolve             with --cfg hydra or all, fill in Hydra's own ${{...}} too
  --version
"""

COMMANDS = {
    "check": "try an environment, and say whether it is sound",
    "tune": "find good settings, and confirm them on new seeds",
    "resume": "continue a run or a whole sweep, in place",
    "eval": "evaluate a saved policy on new episodes",
    "report": "compare runs: a ranked table, an HTML page and figures",
    "variance": "compare the variance of gradient estimators at a saved policy",
    "export": "save a policy as .pt2 or .onnx, to use without pgrun",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


class _TrainParser(_Parser):
    def error(self, message: str) -> NoReturn:
        super().error(
            f"{message}. Settings are typed as key=value, and a config folder with --config-dir"
        )

    def format_help(self) -> str:
        choices = []
        for group in ("env", "experiment", "net", "baseline"):
            files = resources.files("pgrun.conf").joinpath(group).iterdir()
            names = sorted(
                file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml")
            )
            default = ["the environment's tuned recipe (default)"] * (group == "experiment")
            choices.append(f"  {group:<12}{', '.join(default + names)}")
        usages = {name: f"{name} {'env.id=ID' if name == 'check' else 'DIR'}" for name in COMMANDS}
        commands = [f"  pgrun {usages[name]:<18}{purpose}" for name, purpose in COMMANDS.items()]
        return _HELP.format(commands="\n".join(commands), choices="\n".join(choices))


def train_parser() -> argparse.ArgumentParser:
    # Not Hydra's parser, whose help describes Hydra, and which fails to build on Python 3.14.
    parser = _TrainParser(prog="pgrun", allow_abbrev=False)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-name", "-cn", default="config")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--version", action="version", version=f"pgrun {VERSION}")
    return parser


def _count(least: int, most: int) -> dict[str, object]:
    def whole_number(text: str) -> int:
        value = float(text)
        if not (least <= value <= most and value.is_integer()):
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} to {most:,}")
        return int(value)

    whole_number.__name__ = "number"
    return {"type": whole_number, "metavar": "N"}


def _add_report_options(parser: argparse.ArgumentParser) -> None:
    """Their values are checked with those of `pgrun.report`, in reports/options.py."""
    add: Any = parser.add_argument
    add("directories", nargs="+", metavar="DIR", help="runs or sweeps, finished or not")
    add("--output", metavar="DIR", help="default: report/ in the first DIR")

    add = parser.add_argument_group("what is compared").add_argument
    add("--where", metavar="KEY=VALUE", action="append", help="only these runs (repeatable)")
    add("--x", choices=["episodes", "steps", "updates"], help="the unit to plot and rank in")
    add("--at", metavar="N", help="rank at N of that unit, and end the curves there")
    add(
        "--window",
        metavar="N",
        help="average over N episodes (default: 100), or N updates with --x updates",
    )
    add(
        "--statistic",
        choices=["iqm", "mean", "median"],
        help="how to aggregate seeds (default: iqm, the interquartile mean)",
    )
    add("--best-over", metavar="KEY", help="compare settings, each at its best value of KEY")

    add = parser.add_argument_group("the figures").add_argument
    add("--metric", action="append", help="any logged metric (repeatable; default: the return)")
    add("--split", metavar="KEY", help="a panel for each value of KEY, on shared axes")
    add(
        "--line",
        metavar="NAME=VALUE",
        action="append",
        help="a horizontal reference line (repeatable)",
    )
    add(
        "--label",
        nargs=2,
        metavar=("KEY=VALUE", "NAME"),
        action="append",
        help="your own name for a curve or panel (repeatable)",
    )
    add(
        "--colour",
        "--color",
        metavar="KEY",
        action="append",
        help="colour the curves by KEY (repeatable)",
    )
    for text in ("--title", "--xlabel", "--ylabel"):
        add(text, metavar="TEXT")
    add("--ylim", nargs=2, metavar=("LOW", "HIGH"))
    add("--no-bands", action="store_true", help="leave the 95%% bands out")


def command_parser(command: str) -> argparse.ArgumentParser:
    parser = _Parser(prog=f"pgrun {command}", description=f"{COMMANDS[command].capitalize()}.")
    add: Any = parser.add_argument
    if command == "report":
        _add_report_options(parser)
        return parser
    if command == "check":
        add("--same-as", metavar="ID", help="instead, test that it behaves like this environment")
    if command == "tune":
        held_out = (
            "choose by evaluation on a changed task, as in +env.kwargs.year=2024 (repeatable)"
        )
        add("--on", metavar="CHANGE", action="append", default=[], help=held_out)
        most = "train at most N times one run's budget (default: 30)"
        add("--limit", **_count(1, 10_000), default=30, help=most)
    if command in ("check", "tune"):
        add("settings", nargs="*", help="as for training, such as env.id=my_envs:Shop")
        add("--config-dir", "-cd", metavar="DIR", help="as for training")
        add("--config-name", "-cn", metavar="NAME", default="config", help="as for training")
        return parser

    add("directory", metavar="DIR")
    add(
        "--trust",
        action="store_true",
        help="allow importing the Python code that the run's settings name",
    )
    if command == "resume":
        add(
            "settings",
            nargs="*",
            help="a larger budget (episodes=N), device=..., or hydra/launcher=...",
        )
        return parser

    default = "a policy from mid-training" if command == "variance" else "last"
    add("--checkpoint", help=f"last, best or an episode number (default: {default})")
    if command in ("eval", "export"):
        add("--greedy", action="store_true", help="take the likeliest action instead of sampling")
    if command == "eval":
        add("settings", nargs="*", help="changes to the environment, as in +env.kwargs.size=8")
        add(
            "--against",
            action="append",
            default=[],
            metavar="RULE",
            help="compare with `random`, or with your module:function that maps an observation to an action",
        )
        add("--episodes", **_count(1, 1_000_000), default=100, help="default: 100")
        add("--video", metavar="FILE", help="also record the first episode, as .gif or .mp4")
    if command == "export":
        add(
            "--output",
            metavar="FILE",
            required=True,
            help="the file to write, ending in .pt2 or .onnx",
        )
    if command == "variance":
        add(
            "--batches",
            **_count(8, 2000),
            default=200,
            help="gradient samples for each estimator (default: 200)",
        )
        add(
            "--batch-size",
            **_count(2, 10_000),
            default=8,
            help="episodes in each batch (default: 8)",
        )
    return parser
