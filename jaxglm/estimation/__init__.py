"""From a problem to an estimate."""
