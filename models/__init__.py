"""A gallery of plain numpyro models with random effects, each with its data.

Every module has the same three functions:

``model(...)``
    The numpyro model. Its outcomes default to None, which simulates them.
``data()``
    The model's keyword arguments, as numpy arrays.
``likelihood(**options)``
    The model with its effects integrated out, bound to the data. Options such as ``rule`` and
    ``tol`` go to `remarg.marginalize`.

A module for a table of counts has one subject per response pattern, and ``COUNTS`` says how many
people gave each.
"""
