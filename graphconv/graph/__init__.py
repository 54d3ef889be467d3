"""Descriptors, the graph builder, and shape and dtype inference. Independent of arrays and GPUs."""

from graphconv.graph.builder import Graph, GraphBuilder
from graphconv.graph.convolution import ConvDesc
from graphconv.graph.dtypes import DType
from graphconv.graph.packed import PackedDesc
from graphconv.graph.pointwise import PointwiseDesc
from graphconv.graph.problem import ConvKind, EpilogueOp, Problem
from graphconv.graph.signature import Signature
from graphconv.graph.tensor import TensorDesc

__all__ = [
    "ConvDesc",
    "ConvKind",
    "DType",
    "EpilogueOp",
    "Graph",
    "GraphBuilder",
    "PackedDesc",
    "PointwiseDesc",
    "Problem",
    "Signature",
    "TensorDesc",
]
