"""Settings: their schema, their checks, and importing the code that they name."""
