"""Passes on scans. `motion.py` takes out of a loop all that need not wait for its carries."""
