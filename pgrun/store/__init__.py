"""Run directories: settings, logs and checkpoints on disk. Knows nothing of the maths."""
