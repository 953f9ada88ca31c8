"""Files to tables, and what their columns hold."""
