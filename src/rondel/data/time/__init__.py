"""Cells to times, and times to the steps of a calendar."""
