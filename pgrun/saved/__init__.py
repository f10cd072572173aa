"""Using saved policies: evaluate, load, export, and measure the gradient's variance."""
