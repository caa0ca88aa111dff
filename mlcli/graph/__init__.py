"""The flat graph that nested layers compile to: its construction, optimization passes, parameters and execution."""
