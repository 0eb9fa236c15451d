"""Maximum likelihood and posterior modes, with their standard errors, intervals and tests.

Begin with `maximum`, which runs a fit. It maximises an `objective` by a `search`, which `starts`
and `restarts` begin and `convergence` completes, and it returns the `Fit` of `result`.
"""
