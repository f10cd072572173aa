"""The one path from a command to its results: plan, lay out, execute."""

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
from pgrun.runner.plan import inherit, plan
from pgrun.runner.progress import banner
from pgrun.runner.results import Painter, RunResult, conclude, painter_for
from pgrun.runner.study import run_study
from pgrun.store.run import Run
from pgrun.text import say


def train(command: Command, may_continue: bool = False) -> list[RunResult]:
    with own_hydra_state():
        composer, envs, trained = Composer(command), EnvCatalogue(), list[Run]()
        composer.refuse_in_other_mode()
        with Destination(composer, may_continue) as destination:
            root, launcher = destination.root, Launcher(composer, destination.root)
            painters: list[Painter] = []

            def train_jobs(jobs: Sequence[Sequence[Override]], first_number: int = 0) -> list[Run]:
                runs = plan(composer, jobs, root, envs, first_number)
                launcher.check(runs, envs)
                runs = destination.lay_out(runs, envs)
                if not trained:
                    launcher.start()
                    announce(banner(runs, envs))
                    painters.append(destination.enter_context(painter_for(runs)))
                trained.extend(runs)
                launcher.execute(runs, envs)
                return runs

            if composer.is_study:
                run_study(composer, root, destination.is_continuing, train_jobs)
            else:
                train_jobs(composer.grid())
            results = conclude(root, trained, paint=painters[0])
            launcher.end(trained)
            return results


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
