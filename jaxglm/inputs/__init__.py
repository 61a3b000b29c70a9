"""From the user's data to one checked problem."""
