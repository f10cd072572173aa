"""Record an episode as a GIF or MP4."""

import contextlib
import os
import subprocess
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from pgrun.envs.catalogue import inspect_env
from pgrun.envs.instance import Instance
from pgrun.envs.making import explain_dependency
from pgrun.kernels.randomness import TESTING
from pgrun.messages import UsageError, missing_extra
from pgrun.plugins.generators import repeatable_numerics
from pgrun.policy.distribution import Sampler
from pgrun.rollout.base import Request
from pgrun.rollout.gym_player import EpisodeQueue, make_player
from pgrun.saved.restore import restore
from pgrun.store.checkpoint import Checkpoint
from pgrun.store.files import writing
from pgrun.text import shown_path


def record(saved: Checkpoint, greedy: bool, path: Path) -> None:
    """The evaluation's first episode."""
    if path.suffix not in (".gif", ".mp4"):
        raise UsageError(f"--video {path.name} must end in .gif or .mp4.")
    try:
        import imageio.v2 as imageio
    except ModuleNotFoundError:
        raise missing_extra("--video", "video") from None
    if path.suffix == ".mp4":
        _check_ffmpeg()
    for variable in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(variable, "dummy")  # frames need neither a window nor sound
    settings = saved.settings
    env = inspect_env(settings.env)
    writer: Any = None

    def add_frame(game: gym.Env[Any, Any]) -> None:
        nonlocal writer
        if not isinstance(frame := game.render(), np.ndarray):
            raise UsageError(
                f"{settings.env.id} cannot record a video: it has no rgb_array render mode."
            )
        if writer is None:
            rate = game.metadata.get("render_fps") or 30
            pace: Any = (
                {"fps": rate, "macro_block_size": 2}
                if path.suffix == ".mp4"
                else {"duration": 1000 / rate, "loop": 0}
            )
            with writing(path):
                writer = stack.enter_context(imageio.get_writer(path, **pace))
        writer.append_data(frame)

    class Filmed(gym.Wrapper[Any, Any, Any, Any]):
        def step(self, action: Any) -> Any:
            result = self.env.step(action)
            add_frame(self.env)
            return result

    request, policy = Request.for_one_run(TESTING, settings.seed, 0, 1), restore(saved, env)
    player = make_player(
        settings, env, Sampler(env.actions.options, policy.actions.mapping, greedy)
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(repeatable_numerics(settings.uses_torch))
        instance = Instance(settings, env, saved.environment_state, render_mode="rgb_array")
        stack.callback(instance.close)
        instance.env = Filmed(instance.env)
        try:
            player.play(lambda _: instance, request, 0, policy.state(), EpisodeQueue(request, 0))
        except gym.error.DependencyNotInstalled as error:
            raise explain_dependency(error) from None
    print(f"Recorded {shown_path(path)}")


def _check_ffmpeg() -> None:
    try:
        import imageio_ffmpeg  # type: ignore[import-untyped]

        imageio_ffmpeg.get_ffmpeg_version()
    except ModuleNotFoundError:
        raise missing_extra("An .mp4 video", "video") from None
    except (RuntimeError, OSError, subprocess.CalledProcessError):
        raise UsageError(
            "An .mp4 video needs ffmpeg, and none would run. "
            "Install it, point IMAGEIO_FFMPEG_EXE at it, or record a .gif."
        ) from None
