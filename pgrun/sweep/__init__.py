"""From jobs to runs, from runs to populations, and populations onto cores. Knows nothing of the maths."""
