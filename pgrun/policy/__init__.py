"""Networks and action distributions. Of an environment it knows only the spaces."""
