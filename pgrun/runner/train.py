"""The one path from a command to its results: plan, lay out, execute."""

import contextlib
from collections.abc import Sequence

import yaml
from omegaconf import OmegaConf

from pgrun.config.command import Axis, Command, Override
from pgrun.config.compose import Composer, own_hydra_state, resolving
from pgrun.config.schema import parse_settings, to_dict
from pgrun.config.trees import Tree, escaped
from pgrun.envs.catalogue import EnvCatalogue
from pgrun.messages import UsageError, announce
from pgrun.runner.destination import Destination
from pgrun.runner.launchers import Launcher
from pgrun.runner.painter import Painter, paint_here
from pgrun.runner.plan import inherit, plan
from pgrun.runner.progress import banner
from pgrun.runner.results import RunResult, conclude
from pgrun.runner.study import run_study
from pgrun.store.run import Run
from pgrun.text import say


class Training(contextlib.ExitStack):
    """One command's directory and launcher, for as many batches of jobs as it has."""

    def __init__(self, command: Command, may_continue: bool) -> None:
        with contextlib.ExitStack() as stack:
            super().__init__()
            stack.enter_context(own_hydra_state())
            self.composer, self.envs, self.runs = Composer(command), EnvCatalogue(), list[Run]()
            self.composer.refuse_in_other_mode()
            self.destination = stack.enter_context(Destination(self.composer, may_continue))
            self.root = self.destination.root
            self._launcher = Launcher(self.composer, self.root)
            self.push(stack.pop_all())

    def train(
        self,
        jobs: Sequence[Sequence[Override]],
        first_number: int = 0,
        folder: str = "",
        names: Sequence[str] = (),
    ) -> list[Run]:
        runs = plan(self.composer, jobs, self.root / folder, self.envs, first_number, names)
        self._launcher.check(runs, self.envs)
        runs = self.destination.lay_out(runs, self.envs)
        if not self.runs:
            self._launcher.start()
            if not names:
                announce(banner(runs, self.envs))
        self.runs += runs
        self._launcher.execute(runs, self.envs)
        return runs

    def conclude(self, runs: Sequence[Run], paint: Painter = paint_here) -> list[RunResult]:
        results = conclude(self.root, runs, paint=paint)
        self._launcher.end(runs)
        return results


def train(
    command: Command, may_continue: bool = False, paint: Painter = paint_here
) -> list[RunResult]:
    with Training(command, may_continue) as training:
        composer = training.composer
        if composer.is_study:
            run_study(composer, training.root, training.destination.is_continuing, training.train)
        else:
            training.train(composer.grid())
        return training.conclude(training.runs, paint)


def show_settings(command: Command, part: str, resolve: bool) -> None:
    """`--cfg job`, `hydra` or `all`."""
    if any(isinstance(override, Axis) for override in command.overrides):
        raise UsageError("--cfg shows one job. Give each setting one value.")
    with own_hydra_state():
        composer, shown = Composer(command), Tree()
        config, root = composer.config, Destination(composer).root
        config.hydra.runtime.output_dir = escaped(str(root))
        if part != "hydra":
            settings = parse_settings(composer.job(command.overrides, 0, root).tree)
            shown |= to_dict(inherit(settings, {override.key for override in command.overrides}))
        if part != "job":
            if resolve:
                with resolving(config):
                    OmegaConf.resolve(config.hydra)
            shown["hydra"] = OmegaConf.to_container(config.hydra, enum_to_str=True)
        say(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True).rstrip("\n"))
