"""Networks and action distributions. Knows nothing of environments or files."""
