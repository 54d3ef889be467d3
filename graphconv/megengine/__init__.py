"""Convolution operators with the interface of MegEngine's MegDNN, as a framework backend."""

from graphconv.megengine.algorithms import AlgoAttribute, AlgorithmDesc, AlgorithmInfo
from graphconv.megengine.dtypes import QuantizedS8, QuantizedS32
from graphconv.megengine.operators import (
    ConvBiasForward,
    ConvolutionBackwardData,
    ConvolutionBackwardFilter,
    ConvolutionForward,
)
from graphconv.megengine.param import ComputeMode, Format, Mode, NonlineMode, Param, Sparse
from graphconv.megengine.policy import ExecutionPolicy, Strategy
from graphconv.megengine.preprocessing import PreprocessedFilter
from graphconv.megengine.tensors import TensorLayout, TensorND, Workspace

__all__ = [
    "AlgoAttribute",
    "AlgorithmDesc",
    "AlgorithmInfo",
    "ComputeMode",
    "ConvBiasForward",
    "ConvolutionBackwardData",
    "ConvolutionBackwardFilter",
    "ConvolutionForward",
    "ExecutionPolicy",
    "Format",
    "Mode",
    "NonlineMode",
    "Param",
    "PreprocessedFilter",
    "QuantizedS8",
    "QuantizedS32",
    "Sparse",
    "Strategy",
    "TensorLayout",
    "TensorND",
    "Workspace",
]
