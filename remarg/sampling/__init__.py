"""NUTS on the marginal posterior.

Begin with `run`. It finds the posterior's `modes`, picks a `cheap_rule`, makes the `potential`, and
runs the `chains` in it after their `warmup`. `left_out` runs them again without a subject.
"""
