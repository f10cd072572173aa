"""Update rules, which turn an objective into steps, and the optimisers that take them.

A rule is a module with `update(objective, gradient, optimiser, rates)`, named as its setting is.
`gradient` is the objective's, at the parameters that played the batch.
"""
