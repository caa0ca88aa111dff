"""Text generation with character-level language models: sampling, and constrained decoding of poems."""
