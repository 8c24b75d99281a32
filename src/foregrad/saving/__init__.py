"""Saved programs. docs/saved-programs.md gives the format, which every later release must go on reading."""
