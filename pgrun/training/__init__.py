"""The training loop, and the state of the runs that it trains."""
