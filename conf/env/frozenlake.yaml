id: FrozenLake8x8-v1
