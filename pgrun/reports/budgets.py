"""Choose the budget at which a set of runs is scored."""

from collections.abc import Sequence

import numpy as np

from pgrun.reports.history import Budget, History


def spelled_budget(budget: Budget) -> str:
    amounts = " or ".join(f"{amount:,} {unit}" for unit, amount in budget.items())
    return amounts + ", whichever came first" * (len(budget) > 1)


def main_unit(histories: Sequence[History], budget: Budget) -> str:
    """The unit in which most runs used up the budget."""
    return max(budget, key=lambda unit: sum(h.reach(unit) >= budget[unit] for h in histories))


def reached_budget(histories: Sequence[History], typed: Budget) -> Budget:
    """`typed` once most runs are there. Until then, the part of it that all but stragglers reached."""
    shares = np.sort([
        1.0 if history.covers(typed) else history.share_of(typed)
        for history in histories
        if not (history.has_failed or history.problem)
    ])  # fmt: skip
    shares = shares[shares > 0]
    if not len(shares) or np.mean(shares >= 1) > 0.5:
        return typed
    # A median weighted by work, which no number of abandoned starts can move far.
    typical = shares[shares.cumsum().searchsorted(shares.sum() / 2)]
    share = shares[shares >= typical / 2][0]
    # The small addition keeps 0.29 * 100 from becoming 28.
    return {unit: max(int(share * amount + 1e-6), 1) for unit, amount in typed.items()}


def converted(histories: Sequence[History], budget: Budget, unit: str) -> Budget:
    """As much of `unit` as every run that covers `budget` has used."""
    if list(budget) == [unit]:
        return budget
    covering = [h for h in histories if h.covers(budget) and h.reach(unit)]
    limits = [h.reach(unit) for h in covering if not (h.has_failed or h.stopped_at_goal)]
    amount = min(limits) if limits else max((h.reach(unit) for h in covering), default=1)
    return {unit: max(int(min(amount, budget.get(unit, amount))), 1)}
