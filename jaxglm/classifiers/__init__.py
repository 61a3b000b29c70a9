"""Naive Bayes and nearest neighbours."""
