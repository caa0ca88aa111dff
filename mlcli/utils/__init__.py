"""File system, memory, shape and progress helpers that depend on no other package."""
