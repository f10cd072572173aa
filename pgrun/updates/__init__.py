"""Update rules, which turn an objective into steps, and the optimisers that take them.

A rule is a module named as its setting is, with a subclass of `batch.Rule` that is also called `Rule`.
"""
