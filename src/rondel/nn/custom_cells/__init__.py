"""Layers over custom cells."""
