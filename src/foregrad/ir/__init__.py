"""The intermediate representation that every stage reads and writes. It imports no torch."""
