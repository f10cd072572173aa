"""Rankings of runs, as tables, figures and a page."""
