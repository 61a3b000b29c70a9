"""From a table's columns to a design, by a formula."""
