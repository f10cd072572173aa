"""`pgrun eval`: fresh episodes of saved policies, and of the rules that they should beat."""
