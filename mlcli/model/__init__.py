"""`Model` and `Sequential`: the public interface to building, training and running a network."""

from mlcli.model.model import Model, Sequential

__all__ = ["Model", "Sequential"]
