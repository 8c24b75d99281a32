"""Plans: what a trace's forward saves, and the programs that run it and its backwards."""
