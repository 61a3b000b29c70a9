"""Gradient descent, Newton's method and least squares."""
