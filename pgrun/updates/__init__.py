"""Update rules, which turn gradients into steps, and the optimisers that take them."""
