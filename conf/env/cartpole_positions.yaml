# CartPole without its velocities, which a policy must work out from what it remembers.
id: pgrun/CartPolePositions-v0
