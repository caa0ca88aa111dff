"""Image files: the `images` source, its directory layouts, decoding, and preparation for prediction."""
