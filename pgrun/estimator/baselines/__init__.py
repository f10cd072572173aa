"""Baselines b[i,t]: estimates of G[i,t] that are subtracted from it."""

from pgrun.estimator.baselines.base import Baseline, Context, NoBaseline
from pgrun.estimator.baselines.batch_mean import BatchMean, LeaveOneOut
from pgrun.estimator.baselines.linear import Linear
from pgrun.estimator.baselines.running import Running
from pgrun.estimator.baselines.value import PerStepValue, Value

BASELINES: dict[str, type[Baseline]] = {
    "none": NoBaseline,
    "mean": BatchMean,
    "leave_one_out": LeaveOneOut,
    "running": Running,
    "linear": Linear,
    "value": Value,
}


def make_baseline(context: Context) -> Baseline:
    choice = context.runs[0].baseline
    if choice.name == "value" and context.runs[0].update == "per_step":
        return PerStepValue(context)
    return BASELINES[choice.name](context)
