"""Passes from graph to graph, and from a graph to a schedule. pipeline.py gives their order."""
