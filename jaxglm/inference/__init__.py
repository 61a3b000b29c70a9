"""Rank, separation, covariance and tests."""
