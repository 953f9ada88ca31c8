"""One step of a cell as plain data: its values, checks and passes. Never imports torch."""
