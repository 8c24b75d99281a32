"""Finds the variant that serves a call, or traces and assembles one from the parts in `runtime/`."""
