"""Action masks, wherever an environment offers them, as one flag for each logit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from pgrun.envs.action_spaces import ActionAdapter, Space
from pgrun.envs.observations import as_array
from pgrun.errors import UsageError

KEY, METHOD = "action_mask", "action_masks"
UNUSED_MASK = "The environment offers an action mask that is not in use. Add env.action_mask=true."


def mask_in(*holders: Any) -> Any:
    """From the first of these infos or observations that has one, else None."""
    for holder in holders:
        if isinstance(holder, Mapping) and KEY in holder:
            return holder[KEY]
    return None


def flat_mask(space: Space, mask: Any) -> np.ndarray:
    """A mask has the space's own structure, as for `Space.sample`, or lists every flag in order."""
    if mask is None or isinstance(space, spaces.Box):
        return np.ones(ActionAdapter(space).actions.logits, bool)
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        if unknown := mask.keys() - space.keys():
            raise UsageError(
                f"The action mask has a part {unknown.pop()!r}, but the action space has only "
                f"{', '.join(map(repr, space))}."
            )
        return np.concatenate([flat_mask(part, mask.get(key)) for key, part in space.items()])
    if (
        isinstance(space, spaces.Dict)
        and sum(not isinstance(p, spaces.Box) for p in space.values()) > 1
    ):
        raise UsageError(
            "Gymnasium may reorder a Dict action space's keys, so give its mask as a dict, "
            f"by {', '.join(map(repr, space))}."
        )
    parts = list(mask.values()) if isinstance(mask, Mapping) else mask
    if not isinstance(parts, tuple | list) or all(map(np.isscalar, parts)):
        return as_array(parts).ravel() != 0
    if isinstance(space, spaces.Tuple | spaces.Dict) and len(parts) == len(space):
        subspaces = space.values() if isinstance(space, spaces.Dict) else space.spaces
        return np.concatenate([*map(flat_mask, subspaces, parts)])
    if isinstance(space, spaces.MultiDiscrete) and space.shape == (len(parts),):
        return np.concatenate([flat_mask(space[index], part) for index, part in enumerate(parts)])
    return np.concatenate([flat_mask(Space(), part) for part in parts if part is not None])
