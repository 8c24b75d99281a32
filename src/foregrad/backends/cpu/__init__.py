"""The CPU target: a kernel as header-free C, written against the vector functions in `native/c`."""
