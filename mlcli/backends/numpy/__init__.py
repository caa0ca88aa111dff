"""Every operation in plain array code: the reference for `cpu`, and the base of `cuda`."""
