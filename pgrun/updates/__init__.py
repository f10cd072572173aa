"""Update rules, which turn an objective into steps, and the optimisers that take them."""

from pgrun.updates.batch import BatchUpdate, PerStepUpdate
from pgrun.updates.clipped import ClippedUpdate
from pgrun.updates.natural import NaturalUpdate

UPDATE_RULES: dict[str, type[BatchUpdate]] = {
    "batch": BatchUpdate,
    "per_step": PerStepUpdate,
    "natural": NaturalUpdate,
    "clipped": ClippedUpdate,
}
