"""The C compiler driver, its cache, and the prelude that every kernel includes."""
