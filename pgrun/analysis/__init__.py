"""Evaluation, statistics, reports, figures and export. Knows nothing of the training loop."""
