"""Policy and environment in, whole episodes out. Knows nothing of losses."""
