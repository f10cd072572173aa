"""What pgrun's Numba kernels are built from. Knows nothing of reinforcement learning."""
