"""Loading YAML into validated settings, with errors that give the file and line."""
