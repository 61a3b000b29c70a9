"""What a fitted model answers: tests, intervals, effects and diagnostics."""
