"""Instruments that study a loss."""
