"""The Python state that a directly traced function reads and writes.

The function runs for real, and `observer.py` reads each instruction's operands off the frame's stack, so no second
interpreter has to keep up with the language. A number that differs from an earlier trace's is swapped for a symbol on
the stack, so the object that holds it never changes. Native code cannot be followed, so whatever it is given is guarded
whole. torch's own Python is trusted, apart from modules, optimizers, distributions and what it does to known objects.
"""
