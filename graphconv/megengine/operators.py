"""MegDNN's convolution operators.

Shapes in this module are for Format.NCHW and Sparse.DENSE: N is the batch size, C and K are the
input and output channels, H x W and P x Q the input and output sizes, and R x S the filter size.
`exec` enqueues its work on a stream and writes only to its last tensor. It may synchronize only
while it plans for new layouts.
"""

from typing import Any

from graphconv.graph import ConvKind
from graphconv.megengine.base import Operator
from graphconv.megengine.preprocessing import PreprocessedFilter
from graphconv.megengine.tensors import TensorLayout, TensorND


class ConvolutionForward(Operator):
    """Computes dst = conv(src, filter). See `Operator` for the constructor's arguments.

    Example:
        >>> operator = ConvolutionForward(Param(pad_h=1, pad_w=1))
        >>> operator.exec(TensorND(x), TensorND(w), TensorND(y))
    """

    names, _kind = ("src", "filter", "dst"), ConvKind.FORWARD

    def deduce_layout(
        self, src: TensorLayout, filter: TensorLayout, dst: Any = None
    ) -> TensorLayout:
        """Return the layout of dst. A dtype or a layout as `dst` presets the output dtype."""
        return self._deduce_layout((src, filter), dst)

    def exec(
        self,
        src: TensorND,
        filter: TensorND | None,
        dst: TensorND,
        workspace: Any = None,
        *,
        preprocessed_filter: PreprocessedFilter | None = None,
        stream: Any = None,
    ) -> None:
        """Enqueue the convolution.

        Args:
            src: The input, of shape (N, C, H, W).
            filter: The weights, of shape (K, C, R, S), or None with `preprocessed_filter`.
            dst: The output, of shape (N, K, P, Q).
            workspace: A Workspace or a contiguous array. By default, the arrays' allocator is used.
            preprocessed_filter: A result of `exec_preprocess`, which replaces `filter`.
            stream: A CuPy or torch stream, or a handle. The default is the current stream.
        """
        if preprocessed_filter is not None:
            filter = PreprocessedFilter.check_instance(preprocessed_filter)
        self._execute_call((src, filter, dst), workspace, stream)

    def exec_preprocess(
        self, src: TensorLayout, filter: TensorND, dst: TensorLayout, *, stream: Any = None
    ) -> PreprocessedFilter:
        """Return a copy of `filter` prepacked for these layouts. Synchronizes the stream."""
        return self._preprocess_filter((src, filter, dst), stream)


class ConvBiasForward(Operator):
    """Computes dst = nonline_mode(conv(src, filter) + bias + z).

    See `Operator` for the constructor's arguments.

    Example:
        >>> operator = ConvBiasForward(Param(pad_h=1, pad_w=1, nonline_mode="RELU"))
        >>> operator.exec(TensorND(x), TensorND(w), TensorND(bias), None, TensorND(y))
    """

    names, _kind = ("src", "filter", "bias", "z", "dst"), ConvKind.FORWARD

    def deduce_layout(
        self,
        src: TensorLayout,
        filter: TensorLayout,
        bias: TensorLayout | None = None,
        z: TensorLayout | None = None,
        dst: Any = None,
    ) -> TensorLayout:
        """Return the layout of dst, which does not depend on `bias` or `z`.

        A dtype or a layout as `dst` presets the output dtype.
        """
        return self._deduce_layout((src, filter), dst)

    def exec(
        self,
        src: TensorND,
        filter: TensorND | None,
        bias: TensorND | None = None,
        z: TensorND | None = None,
        dst: TensorND | None = None,
        workspace: Any = None,
        *,
        preprocessed_filter: PreprocessedFilter | None = None,
        stream: Any = None,
    ) -> None:
        """Enqueue the fused convolution.

        Args:
            src: The input, of shape (N, C, H, W).
            filter: The weights, of shape (K, C, R, S), or None with `preprocessed_filter`.
            bias: A tensor of shape (1, K, 1, 1) or of dst's shape, or None.
            z: A residual of dst's shape, or None.
            dst: The output, of shape (N, K, P, Q). It is required, and may be the same memory as z.
            workspace: A Workspace or a contiguous array. By default, the arrays' allocator is used.
            preprocessed_filter: A result of `exec_preprocess`, which replaces `filter`.
            stream: A CuPy or torch stream, or a handle. The default is the current stream.
        """
        if preprocessed_filter is not None:
            filter = PreprocessedFilter.check_instance(preprocessed_filter)
        self._execute_call((src, filter, bias, z, dst), workspace, stream)

    def exec_preprocess(
        self,
        src: TensorLayout,
        filter: TensorND,
        bias: TensorLayout | None = None,
        z: TensorLayout | None = None,
        dst: TensorLayout | None = None,
        *,
        stream: Any = None,
    ) -> PreprocessedFilter:
        """Return a copy of `filter` prepacked for these layouts. Synchronizes the stream."""
        return self._preprocess_filter((src, filter, bias, z, dst), stream)


class ConvolutionBackwardData(Operator):
    """Computes the gradient of a convolution with respect to src.

    See `Operator` for the constructor's arguments.

    Example:
        >>> ConvolutionBackwardData(param).exec(TensorND(w), TensorND(dy), TensorND(dx))
    """

    names, _kind = ("filter", "diff", "grad"), ConvKind.DGRAD

    def deduce_layout(
        self, filter: TensorLayout, diff: TensorLayout, grad: Any = None
    ) -> TensorLayout:
        """Return the smallest valid layout of grad. With a stride, `exec` accepts larger ones too.

        A dtype or a layout as `grad` presets the output dtype.
        """
        return self._deduce_layout((filter, diff), grad)

    def exec(
        self,
        filter: TensorND,
        diff: TensorND,
        grad: TensorND,
        workspace: Any = None,
        *,
        stream: Any = None,
    ) -> None:
        """Enqueue the data gradient.

        Args:
            filter: The weights, of shape (K, C, R, S).
            diff: The gradient of dst, of shape (N, K, P, Q).
            grad: The output, of shape (N, C, H, W).
            workspace: A Workspace or a contiguous array. By default, the arrays' allocator is used.
            stream: A CuPy or torch stream, or a handle. The default is the current stream.
        """
        self._execute_call((filter, diff, grad), workspace, stream)


class ConvolutionBackwardFilter(Operator):
    """Computes the gradient of a convolution with respect to filter, for floating-point dtypes.

    See `Operator` for the constructor's arguments.

    Example:
        >>> ConvolutionBackwardFilter(param).exec(TensorND(x), TensorND(dy), TensorND(dw))
    """

    names, _kind = ("src", "diff", "grad"), ConvKind.WGRAD

    def exec(
        self,
        src: TensorND,
        diff: TensorND,
        grad: TensorND,
        workspace: Any = None,
        *,
        stream: Any = None,
    ) -> None:
        """Enqueue the filter gradient.

        Args:
            src: The input of the forward pass, of shape (N, C, H, W).
            diff: The gradient of dst, of shape (N, K, P, Q).
            grad: The output, of shape (K, C, R, S).
            workspace: A Workspace or a contiguous array. By default, the arrays' allocator is used.
            stream: A CuPy or torch stream, or a handle. The default is the current stream.
        """
        self._execute_call((src, diff, grad), workspace, stream)
