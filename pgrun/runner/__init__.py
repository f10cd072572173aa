"""Plan, lay out, execute: from a command to trained runs. Knows nothing of the maths."""
