"""Runs a function once on placeholders, and records a pure graph of it and of its backward."""
