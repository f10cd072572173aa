"""pgrun's Hydra plugins. Every Hydra program imports these modules, so they import nothing heavy."""
