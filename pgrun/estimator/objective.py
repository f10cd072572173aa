"""The loss whose gradient is −g."""

from torch import Tensor


def surrogate_terms(
    log_probs: Tensor, weights: Tensor, batch_size: Tensor, bonus: Tensor | None = None
) -> Tensor:
    """−(w[t] log π(a[t] | s[t]) + bonus[t]) / N, for each step.

    The loss is their sum: over time, and as a mean over the N episodes. With w held constant, its
    gradient is −g. `bonus` is β times the entropy.
    """
    terms = log_probs * (-weights / batch_size)
    return terms if bonus is None else terms - bonus / batch_size
