"""End-to-end operations on run directories: train, resume, load, evaluate and predict."""
