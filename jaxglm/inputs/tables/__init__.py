"""Every kind of table, as typed columns."""
