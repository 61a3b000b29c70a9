"""Pictures of plain arrays. Each function takes a matplotlib axis, or makes one, and returns it."""
