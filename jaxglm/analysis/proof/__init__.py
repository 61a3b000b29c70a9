"""A proof of convexity from a function's traced program."""
