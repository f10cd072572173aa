"""The policy-gradient estimator, with its equations. docs/method.md derives them.

    g = (1/N) Σ_i Σ_t w[i,t] ∇ log π(a[i,t] | s[i,t])

returns.py gives G, baselines/ gives b, weights.py makes w of them, and gradient.py makes g of w.
Each function sees one run or one episode; kernels/each.py applies it to a population.
"""
