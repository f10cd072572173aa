"""Which compiled dynamics, if any, are sure to behave as a given environment does."""

import dataclasses
from typing import Any

import gymnasium as gym

from pgrun.config.schema import EnvSettings
from pgrun.envs.actions import MASK_KEY
from pgrun.envs.builtin import acrobot, cartpole, corridor, mountain_car, pendulum, tables  # noqa: F401 (registers)
from pgrun.envs.dynamics import Dynamics, DynamicsEnv
from pgrun.envs.making import Env, layers

# Keyed by class, not id, so that another id for the same physics gains too, and a subclass does not.
COMPILED = {
    "gymnasium.envs.classic_control.cartpole.CartPoleEnv": cartpole.DYNAMICS,
    "pgrun.envs.builtin.cartpole.CartPolePositions": cartpole.POSITIONS,
    "gymnasium.envs.classic_control.acrobot.AcrobotEnv": acrobot.DYNAMICS,
    "gymnasium.envs.classic_control.pendulum.PendulumEnv": pendulum.DYNAMICS,
    "gymnasium.envs.classic_control.mountain_car.MountainCarEnv": mountain_car.DISCRETE,
    "gymnasium.envs.classic_control.continuous_mountain_car.Continuous_MountainCarEnv": (
        mountain_car.CONTINUOUS
    ),
}
ADDED_BY_MAKE = {gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing}


def class_name(layer: Env) -> str:
    return f"{type(layer).__module__}.{type(layer).__name__}"


def dynamics_for(env: Env, settings: EnvSettings) -> Dynamics | None:
    core = env.unwrapped
    if not settings.compiled or settings.wrappers or not core.spec:
        return None
    if {*map(type, layers(env))} - ADDED_BY_MAKE != {type(core)}:
        return None
    if not (dynamics := _dynamics_of(core, core.spec)):
        return None
    lacks_mask = settings.action_mask and not (
        dynamics.mask and settings.action_mask in (True, MASK_KEY)
    )
    return None if lacks_mask or {*settings.log_info} - {*dynamics.logged} else dynamics


def _dynamics_of(core: Env, spec: Any) -> Dynamics | None:
    if type(core) is DynamicsEnv:
        core.rehearse()
        return dataclasses.replace(core.dynamics, parameters=core.parameters)
    # A factory function might have changed the object that it returns.
    entry = spec.entry_point
    if not (isinstance(entry, type) or str(entry).endswith(f":{type(core).__name__}")):
        return None
    if class_name(core) in tables.CLASSES:
        return tables.read_table(core)
    return None if spec.kwargs else COMPILED.get(class_name(core))
