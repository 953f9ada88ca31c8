"""Splitting data so that validation is unseen."""
