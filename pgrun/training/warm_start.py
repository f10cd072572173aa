"""Give new runs the saved policies that `init.from` names, with their normalisers and critics."""

from collections.abc import Mapping

import numpy as np

from pgrun.caller import notify
from pgrun.config.schema import Settings
from pgrun.rollout.gym_rollout import GymRollout
from pgrun.state import under, within
from pgrun.store.checkpoint import check_fit, rows_of
from pgrun.store.origin import Origin
from pgrun.training.population import Population

# The critic's weights and the scale of its targets. Both optimisers start afresh.
_CRITIC = ("estimator/baseline/network/", "estimator/baseline/targets/")


def warm_start(population: Population, origins: Mapping[int, Origin]) -> None:
    """`origins` is by row."""
    settings, state = population.settings, population.state()
    (example,) = rows_of(state, np.array([0]))
    for row, origin in origins.items():
        tensors, saved = under("policy", origin.policy.tensors), origin.checkpoint
        check_fit(
            origin.directory, tensors, {k: v for k, v in example.items() if k.startswith("policy/")}
        )
        if settings.has_critic and saved.settings.has_critic:
            if _critic_shape(settings) == _critic_shape(saved.settings):
                tensors |= {k: v for k, v in saved.tensors.items() if k.startswith(_CRITIC)}
            else:
                notify(
                    "The critic is initialised anew: the saved one has different layers or inputs."
                )
        # A run whose wrappers keep state trains alone.
        if isinstance(population.rollout, GymRollout):
            population.rollout.wrappers_state = saved.tensors.get("environment/state")
        for name in tensors.keys() & state.keys():
            state[name][row] = tensors[name]
    population.policy.load_state(within("policy", state))
    if settings.has_critic:
        population.estimator.baseline.load_state(within("estimator/baseline", state))


def _critic_shape(settings: Settings) -> object:
    critic = settings.critic
    return critic.hidden, critic.time_input and not critic.bootstrap, critic.normalize_returns
