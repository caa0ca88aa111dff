"""The built-in layers. Each class declares its fields, shapes, parameters, traits and both passes."""

from mlcli.layers.activations import (
    BNLL,
    ELU,
    GELU,
    Activation,
    Clip,
    HardSwish,
    LeakyReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from mlcli.layers.arithmetic import Eltwise, Power, Reduction, Scale
from mlcli.layers.base import Layer, Parameter, ShapeError
from mlcli.layers.containers import Parallel, Residual, Sequential
from mlcli.layers.context import Context
from mlcli.layers.convolution import Conv2D, Deconv2D
from mlcli.layers.dropout import Dropout
from mlcli.layers.embedding import Embedding, Positions
from mlcli.layers.linear import Dense, MatMul
from mlcli.layers.merging import Concat, Crop, Slice, Split
from mlcli.layers.normalization import BatchNorm, LayerNorm
from mlcli.layers.pooling import AvgPool2D, GlobalAvgPool, GlobalMaxPool, MaxPool2D, StochasticPool2D
from mlcli.layers.recurrent import GRU, LSTM
from mlcli.layers.reshaping import Flatten, Pad, Reshape, Tile, Transpose

__all__ = [
    "BNLL", "ELU", "GELU", "GRU", "LSTM", "Activation", "AvgPool2D", "BatchNorm", "Clip", "Concat", "Context", "Conv2D",
    "Crop", "Deconv2D", "Dense", "Dropout", "Eltwise", "Embedding", "Flatten", "GlobalAvgPool", "GlobalMaxPool",
    "HardSwish", "Layer", "LayerNorm", "LeakyReLU", "MatMul", "MaxPool2D", "Pad", "Parallel", "Parameter", "Positions",
    "Power", "ReLU", "Reduction", "Reshape", "Residual", "Scale", "Sequential", "ShapeError", "SiLU", "Sigmoid",
    "Slice", "Softmax", "Split", "StochasticPool2D", "Tanh", "Tile", "Transpose",
]  # fmt: skip
