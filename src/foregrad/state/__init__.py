"""The Python state that a directly traced function reads and writes. docs/architecture.md gives the design."""
