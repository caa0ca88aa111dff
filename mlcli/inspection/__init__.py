"""Inspecting a model without training it: its summary, gradient checks, and the schema and reference of configs."""
