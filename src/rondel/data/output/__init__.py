"""Predictions as tables, files and plots."""
