"""Fits with absorbed effects. Parameters are in the order of the design: the terms, then the levels."""
