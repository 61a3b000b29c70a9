"""Exact nearest-neighbour search in bounded memory."""
