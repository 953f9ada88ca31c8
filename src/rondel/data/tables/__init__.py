"""Files to tables of text cells, and what their columns hold."""
