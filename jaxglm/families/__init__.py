"""What one row costs: losses, links and valid responses."""
