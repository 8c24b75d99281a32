"""Passes on loops. `roll.py` finds them in an unrolled trace, and `motion.py` takes out what need not be in them."""
