# CartPole without its velocities, so the policy needs a memory to infer them.
id: pgrun/CartPolePositions-v0
