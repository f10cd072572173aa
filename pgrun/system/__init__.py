"""Child processes, signals and start-up. Knows nothing of reinforcement learning."""
