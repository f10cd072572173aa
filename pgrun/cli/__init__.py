"""Commands. Hydra stops here and in hydra_plugins/."""
