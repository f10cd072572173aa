"""Which kind of rollout plays a policy's episodes."""

from collections.abc import Sequence

from pgrun.config.schema import Settings
from pgrun.envs.catalogue import EnvFacts
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.policy import Policy
from pgrun.rollout.base import Rollout
from pgrun.rollout.compiled import CompiledRollout, TorchRollout
from pgrun.rollout.gym_rollout import GymRollout
from pgrun.system.processes import Cores


def make_rollout(
    runs: Sequence[Settings], policy: Policy, env: EnvFacts, cores: Cores, greedy: bool = False
) -> Rollout:
    if not env.dynamics:
        return GymRollout(runs, policy, env, cores, greedy)
    kind = CompiledRollout if isinstance(policy.network, CompiledMlp) else TorchRollout
    return kind(policy, env, greedy)
