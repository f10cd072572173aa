"""Episodes on new instances of an environment, and the check of `env.stateless=true` that they allow."""

import contextlib
import dataclasses

import numpy as np

from pgrun.config.schema import Settings
from pgrun.envs.instance import Instance
from pgrun.errors import UsageError
from pgrun.kernels.randomness import REPLAY
from pgrun.rollout.base import Request
from pgrun.rollout.batch import Batch
from pgrun.rollout.episode_queue import EpisodeQueue
from pgrun.rollout.gym_player import GymPlayer, LockstepPlayer
from pgrun.rollout.workers import in_order
from pgrun.state import State

_STEPS_SIDE_BY_SIDE = 200


def play_apart(
    player: GymPlayer,
    settings: Settings,
    request: Request,
    run: int,
    policy: State,
    wrappers_state: np.ndarray | None = None,
    width: int = 1,
) -> Batch:
    with contextlib.ExitStack() as stack:
        instances = [
            stack.enter_context(contextlib.closing(Instance(settings, player.env, wrappers_state)))
            for _ in range(width)
        ]
        queue = EpisodeQueue(request, run, lambda _: width)
        return in_order(player.play(instances.__getitem__, request, run, policy, queue))


def check_replay(player: GymPlayer, settings: Settings, policy: State) -> None:
    """An episode must be the same after another one, or beside it, as it is on its own.

    Tells `player` if that holds only with the global generators kept apart.
    """
    pair = Request.for_one_run(REPLAY, settings.seed, 0, 2)
    alone = play_apart(
        player, settings, Request.for_one_run(REPLAY, settings.seed, 1, 1), 0, policy
    )

    def difference(who: GymPlayer, width: int) -> str | None:
        both = play_apart(who, settings, pair, 0, policy, width=width)
        for name in ("observations", "rewards"):
            second, first = getattr(both, name)[both.lengths[0] :], getattr(alone, name)
            if second.tobytes() != first[: who.env.max_episode_steps].tobytes():
                return (
                    f"{', while another instance was in use,' * (width > 1)} had different {name}"
                )
        return None

    problem = difference(player, 1)
    if not problem and isinstance(player, LockstepPlayer):
        limit = min(player.env.max_episode_steps or _STEPS_SIDE_BY_SIDE, _STEPS_SIDE_BY_SIDE)
        brief = LockstepPlayer(
            player.policy, dataclasses.replace(player.env, max_episode_steps=limit), player.sampler
        )
        if difference(brief, 2):
            player.separates_generators = brief.separates_generators = True
            problem = difference(brief, 2)
    if problem:
        raise UsageError(
            "env.stateless=true, but an episode that was played again with the same "
            f"seed{problem}. Remove that setting."
        )
