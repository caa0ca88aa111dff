"""Terminal output that several commands share. Results go to stdout, and progress and errors to stderr."""
