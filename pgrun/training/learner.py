"""All that a population learns with: policy, rollout, estimator and update rule. Arrays are by run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from pgrun.config.schema import Settings
from pgrun.envs.catalogue import inspect_env
from pgrun.envs.instance import of_wrappers
from pgrun.envs.saved_spaces import keep_scale
from pgrun.estimator.baselines.base import Context, Metrics
from pgrun.estimator.estimator import Estimator
from pgrun.kernels.randomness import EVALUATION, TRAINING
from pgrun.messages import notify
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.policy import Backend, Policy
from pgrun.rollout.base import Request, episodes_per_start
from pgrun.rollout.batch import Batch
from pgrun.rollout.gym_rollout import make_rollout
from pgrun.state import Composite, within
from pgrun.store.checkpoint import Checkpoint, merge_rows, rows_of
from pgrun.system.processes import Cores
from pgrun.training.counters import Counters
from pgrun.updates import UPDATE_RULES
from pgrun.updates.action_scale import ActionScale
from pgrun.updates.batch import in_parts
from pgrun.updates.objective import Objective
from pgrun.updates.optimisers import Optimiser

# The critic's weights and the scale of its targets.
_CRITIC = ("estimator/baseline/network/", "estimator/baseline/targets/")


Part = tuple[Objective, np.ndarray, np.ndarray]  # with its outputs and its gradient


def make_estimator(context: Context) -> Estimator:
    shared = context.runs[0]
    if not (shared.baseline.target or shared.weights.target or shared.loss.target):
        return Estimator(context)
    from pgrun.plugins.estimator import UsersEstimator  # which needs torch

    return UsersEstimator(context)


class Learner(Composite):
    """`runs` may differ only in the numbers that `runner.populations` lists.

    A run that ends stays in the arrays, but is no longer `active` and plays no more episodes.
    """

    def __init__(self, runs: Sequence[Settings], device: str, cores: Cores) -> None:
        self.settings = shared = runs[0]
        self.env = env = inspect_env(shared.env)
        self.backend = backend = Backend(shared, device, cores.count)
        self.policy = Policy(runs, env, backend)
        self.rollout = make_rollout(runs, self.policy, env, cores)
        self.estimator = make_estimator(Context(runs, self.policy, env.max_episode_steps, backend))
        max_norms = np.array([run.clip_grad_norm or 0.0 for run in runs])
        least, most = self.policy.actions.scale_limits()
        has_scale = shared.learns_action_scale and bool((least < most).any())
        self.optimiser = Optimiser(shared.optimizer, self.policy.network, max_norms, has_scale)
        self._scale = ActionScale(runs, self.policy, self.optimiser) if has_scale else None
        self.rule = UPDATE_RULES[shared.update](runs, self.optimiser)
        self.counters = Counters(runs)
        self.active = np.ones(len(runs), bool)
        self.parts = {
            "policy": self.policy,
            "optimiser": self.optimiser,
            "estimator": self.estimator,
            "environment": self.rollout,
            "tally": self.counters,
        }
        self._seeds = np.array([run.seed for run in runs])
        self._sizes = np.array([run.steps_per_update or run.episodes_per_update for run in runs])
        self.most_episodes = int(self._sizes.max())  # in a run's batch
        self._part_steps = np.array([run.part_steps for run in runs])
        self._lr = np.array([run.lr for run in runs])
        own = [run.schedule.lr or ([run.lr, 0] if run.lr_decay else [run.lr]) for run in runs]
        self._lr_schedule, self._schedules = np.array(own), [*self._other_schedules(runs)]
        self._fades = shared.table_decay and env.states and not env.actions.continuous
        self._eval_every = np.array([run.eval_every or 0 for run in runs])

    def _other_schedules(self, runs: Sequence[Settings]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The array that holds each scheduled setting, and the values that it moves through."""
        for key in runs[0].schedule.of_learner.keys() - {"lr"}:
            yield (
                getattr(self.estimator, key),
                np.array([run.schedule.of_learner[key] for run in runs]),
            )
        for name in runs[0].schedule.kwargs:
            yield (
                self.rollout.parameters[name],
                np.array([run.schedule.kwargs[name] for run in runs]),
            )

    def start_from(self, origins: Mapping[int, Checkpoint]) -> None:
        """Give some rows a saved policy, with its normaliser and critic. Optimisers start afresh."""
        state = self.state()
        (example,) = rows_of(within("policy", state), np.array([0]))
        fresh = state["policy/network/parameters"].copy()
        for row, origin in origins.items():
            origin.check_fit(example)
            taken: tuple[str, ...] = ("policy/",)
            if self.settings.has_critic and origin.settings.has_critic:
                if _critic_shape(self.settings) == _critic_shape(origin.settings):
                    taken += _CRITIC
                else:
                    notify(
                        "The critic is initialised anew: the saved one has different layers or inputs."
                    )
            for name in origin.tensors.keys() & state.keys():
                if name.startswith(taken):
                    state[name][row] = origin.tensors[name]
            if self.settings.init.reset_std and (count := self.policy.actions.continuous):
                state["policy/network/parameters"][row, -count:] = fresh[row, -count:]
            keep_scale(self.policy.actions, origin.spaces)
            self.rollout.start_in(of_wrappers(origin.environment_state))
        self.policy.load_state(within("policy", state))
        if self.settings.has_critic:
            self.estimator.baseline.load_state(within("estimator/baseline", state))

    def resume(self, saved: Sequence[Checkpoint | None]) -> None:
        """From the checkpoint of each row that has one."""
        self.load_state(merge_rows(self.state(), saved))
        keep_scale(self.policy.actions, next(filter(None, saved)).spaces)
        if self.env.unsaved:
            notify(
                f"{', '.join(self.env.unsaved)} is created anew, so any state that it keeps between "
                "episodes is lost. To have it saved, give it state_dict and load_state_dict."
            )

    def collect(self) -> Batch:
        for setting, values in self._schedules:
            now = self.counters.follow(values)
            setting[:] = now if setting.dtype.kind == "f" else now.round()
        shared, first = self.settings, self.counters.next_episodes()
        sizes, by_steps = self._sizes * self.active, shared.steps_per_update is not None
        return self.rollout.play(
            Request(TRAINING, self._seeds, first, sizes, by_steps, episodes_per_start(shared))
        )

    def learning_rates(self) -> np.ndarray:
        return self.counters.follow(self._lr_schedule)

    def parts_of(self, whole: Objective, outputs: np.ndarray) -> Iterator[Part]:
        """The batch, or each part of a long one. Take each one's step before asking for the next."""
        for part, own in in_parts(whole, outputs, self._part_steps):
            yield part, own, self.rule.gradient(part, own)

    def update(self, parts: Iterable[Part], rates: np.ndarray) -> Metrics:
        """Apply the rule to each part in turn. Gives the first one's metrics."""
        metrics = []
        for part, outputs, gradient in parts:
            step = self._scale.measure(part, outputs, rates) if self._scale else None
            metrics.append(self.rule.update(part, outputs, gradient, rates, self.counters.updates))
            if self._scale and step:
                self._scale.take(step)
                self.policy.normaliser.forget(step.memory)
                self.estimator.baseline.forget(step.memory)
        if self._fades:
            # It fades faster than the steps do, so that the last policy is sharp.
            decay = self.settings.table_decay * (rates / self._lr) ** 2 * self.active
            self.policy.network.parameters *= 1 - decay[:, None]
        return metrics[0]

    def most_steps_to_replay(self) -> int:
        """The most that a batch could have, if that is few and kernels do its whole update. Or else 0."""
        shared, env, network = self.settings, self.env, self.policy.network
        if not (env.dynamics and isinstance(network, CompiledMlp) and shared.episodes_per_update):
            return 0
        is_simple = shared.update in ("batch", "per_step")
        has_more = (
            shared.uses_torch
            or shared.eval_every
            or env.has_mask
            or self._scale
            or self._fades
            or self._schedules
        )
        steps = sum((self._sizes * self.active).tolist()) * (env.max_episode_steps or 0)
        if has_more or not is_simple:
            return 0
        if not (network.is_one_part(steps) and self.estimator.baseline.can_replay(steps)):
            return 0
        # Larger batches gain little, and would lose their second thread.
        usual = sum(self.counters.steps.tolist()) // max(*self.counters.updates.tolist(), 1)
        return steps if network.is_one_part(4 * usual) else 0

    def evaluate_where_due(self, batch: Batch) -> np.ndarray:
        """The mean return of fresh episodes if `batch` passed a multiple of `eval_every`, else NaN."""
        now, count = self.counters.episodes, self.settings.eval_episodes
        due = now // self._eval_every > (now - batch.counts) // self._eval_every
        means = np.full(len(due), np.nan)
        if due.any():
            request = Request(EVALUATION, self._seeds, self.counters.updates * count, due * count)
            means[due] = self.rollout.play(request).episode_returns.reshape(-1, count).mean(1)
        return means

    def close(self) -> None:
        self.rollout.close()
        self.backend.threads.close()


def _critic_shape(settings: Settings) -> object:
    critic = settings.critic
    return critic.hidden, critic.time_input and not critic.bootstrap, critic.normalize_returns
