"""The loop IR, and the passes on it that every backend may use. docs/architecture.md follows a kernel through them."""
