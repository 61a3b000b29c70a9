"""Fitting, and the fitted models."""
