"""A bound model run on other arguments: new rows, new subjects and new outcomes."""
