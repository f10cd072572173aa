"""Refuse settings that have no meaning together, or that are too large for their environment."""

from itertools import pairwise

from pgrun.config import schema
from pgrun.config.schema import BATCH_SIZES, Settings
from pgrun.envs.catalogue import EnvFacts
from pgrun.messages import UsageError
from pgrun.plugins.imports import locate

MAX_LINEAR_OBSERVATION_SIZE = 1024
_MOST_FROM_CONVOLUTIONS = 8192


def parameter_count(settings: Settings, env: EnvFacts) -> int:
    """Of the built-in networks: the policy's and the critic's. For gru and conv it is an estimate."""
    net, size = settings.net, env.observation_size
    size = min(16 * size, _MOST_FROM_CONVOLUTIONS) if net.name == "conv" else size
    size = env.states or size
    networks = [] if net.target else [[size, *net.hidden, env.actions.outputs]]
    if net.name == "gru":  # each of its three gates reads the layer below, and the memory
        networks += [[*[size, *net.hidden][-2:], *net.hidden[-1:]]] * 3
    networks += (
        [[size, *([] if env.states else settings.critic.hidden), 1]] if settings.has_critic else []
    )
    return sum((inputs + 1) * outputs for sizes in networks for inputs, outputs in pairwise(sizes))


def batch_steps(settings: Settings, episode_length: int) -> int:
    return (settings.steps_per_update or 0) + (settings.episodes_per_update or 1) * episode_length


def check(settings: Settings, env: EnvFacts) -> None:
    _check_combination(settings, env.max_episode_steps)
    for plugin in settings.plugins:
        for target in plugin.imports():
            locate(target)
    if (count := parameter_count(settings, env)) > schema.MAX_PARAMETERS:
        raise UsageError(
            f"net.hidden and critic.hidden make {count:,} parameters, "
            f"and the limit is {schema.MAX_PARAMETERS:,}."
        )
    # A huge time limit is seldom reached. If it is, the rollout refuses to grow past the limit.
    steps = batch_steps(settings, env.likely_length)
    if (count := steps * env.values_per_step) > schema.MAX_BATCH_VALUES:
        raise UsageError(
            f"One batch could hold {count:,} numbers, and the limit is {schema.MAX_BATCH_VALUES:,}. "
            "Lower episodes_per_update or steps_per_update."
        )
    if settings.baseline.name == "linear" and env.observation_size > MAX_LINEAR_OBSERVATION_SIZE:
        raise UsageError(
            f"baseline=linear takes observations of up to {MAX_LINEAR_OBSERVATION_SIZE} numbers, "
            f"and these have {env.observation_size}. Use baseline=value."
        )
    if settings.baseline.name == "linear" and env.states:
        raise UsageError(
            "baseline=linear needs a vector, which net=table lacks. Use baseline=value."
        )
    if settings.init.bias is not None and len(settings.init.bias) != env.actions.outputs:
        raise UsageError(
            f"init.bias needs one number for each of the policy's {env.actions.outputs} outputs. "
            "Change it, or set init.bias=null."
        )
    if settings.net.name in ("gru", "conv") and not settings.net.hidden:
        raise UsageError(f"net={settings.net.name} needs at least one size in net.hidden.")
    if settings.net.name == "conv" and not env.image and len(env.observation_shape) < 2:
        raise UsageError(
            "net=conv needs images: a Box with two or more axes. These observations are flat, so "
            "use net=medium, or add a wrapper that picks out the image."
        )
    if not (env.actions.mapping["high"] > env.actions.mapping["low"]).any():
        raise UsageError(
            f"There is only one action in {env.action_space}, so there is nothing to learn."
        )
    if settings.env.action_mask and not env.actions.logits:
        raise UsageError("env.action_mask=true needs discrete actions.")


def _check_combination(settings: Settings, limit: int | None) -> None:
    if not settings.budget:
        raise UsageError(
            "There is no budget, so training would never end. Set episodes, steps or updates."
        )
    if sum(getattr(settings, name) is not None for name in BATCH_SIZES) != 1:
        raise UsageError(
            "Set one of episodes_per_update and steps_per_update, and the other to null."
        )

    if settings.steps_per_update:
        may_be_one = not limit or settings.steps_per_update <= limit
        above = f"the episode limit of {limit}" if limit else "a typed env.max_episode_steps"
        more_episodes = f"Set steps_per_update above {above}"
    else:
        may_be_one = settings.episodes_per_update == 1
        more_episodes = "Set episodes_per_update to 2 or more"

    if group := settings.group_size:
        if not settings.shared_start:
            raise UsageError(
                "group_size is how many episodes share an initial state, so it needs shared_start=true."
            )
        if group < 2 or (settings.episodes_per_update or 1) % group:
            raise UsageError(
                "Groups must fill the batch. Set group_size to 2 or more, and episodes_per_update to "
                "a multiple of it."
            )
    if may_be_one and settings.baseline.name in ("mean", "leave_one_out"):
        raise UsageError(
            f"baseline={settings.baseline.name} compares the episodes of a batch, and a batch of "
            f"one has none to compare. {more_episodes}, or use baseline=running."
        )
    if settings.returns == "total" and settings.has_critic and settings.critic.gae_lambda < 1:
        raise UsageError(
            "returns=total gives all steps one weight, while GAE gives each its own. "
            "Set critic.gae_lambda=1, or use returns=to_go."
        )
    if may_be_one and settings.returns == "total" and settings.normalize_advantages:
        raise UsageError(
            "With returns=total, normalising a batch of one episode makes every weight 0. "
            f"{more_episodes}, or set normalize_advantages=false."
        )
    if settings.update == "per_step" and settings.episodes_per_update != 1:
        raise UsageError(
            "update=per_step needs batches of exactly one episode. "
            "Set episodes_per_update=1, or use update=batch."
        )
    if (
        settings.has_critic
        and settings.critic.bootstrap
        and 1 in (settings.schedule.gamma or [settings.gamma])
    ):
        raise UsageError(
            "At gamma=1, the bootstrapped return beyond a time limit has no finite value. "
            "Set gamma below 1, or critic.bootstrap=false."
        )
