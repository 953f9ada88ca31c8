"""The layers over a cell of one's own."""
