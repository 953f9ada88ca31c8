"""Bytes to text, and text to tokens."""
