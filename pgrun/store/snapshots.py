"""Choose one of the policies that a checkpoint keeps."""

from collections.abc import Sequence

from pgrun.errors import UsageError
from pgrun.state import within
from pgrun.store.checkpoint import Checkpoint, Snapshot

MID_TRAINING = "mid-training"


def choose(checkpoint: Checkpoint, which: str) -> Snapshot:
    last = Snapshot(checkpoint.counts[0], None, within("policy", checkpoint.tensors))
    by_episode = {
        snapshot.episodes: snapshot for snapshot in (last, *checkpoint.snapshots.values())
    }
    if which == "last":
        return last
    if which == "best":
        return checkpoint.snapshots.get("best", last)
    if which == MID_TRAINING:
        return _mid_training([by_episode[episodes] for episodes in sorted(by_episode)])
    if which.isdecimal() and int(which) in by_episode:
        return by_episode[int(which)]
    numbers = ", ".join(map(str, sorted(by_episode)))
    raise UsageError(
        f"There is no checkpoint {which}. Choose last, best, or one of these episodes: {numbers}."
    )


def _mid_training(policies: Sequence[Snapshot]) -> Snapshot:
    """The last policy before the recent return first got halfway from its lowest to its highest."""
    scored = [
        (snapshot.recent_return, snapshot)
        for snapshot in policies
        if snapshot.recent_return is not None
    ]
    if not scored:
        return policies[0]
    halfway = (min(score for score, _ in scored) + max(score for score, _ in scored)) / 2
    first_past = next(index for index, (score, _) in enumerate(scored) if score >= halfway)
    return scored[max(first_past - 1, 0)][1]
