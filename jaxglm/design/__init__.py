"""How X is stored."""
