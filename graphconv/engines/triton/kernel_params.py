"""The named tuples in which kernels receive a problem. Strides are in elements.

On the host, the fields are constants or the runtime arguments of `arguments`. In a kernel, they are
the corresponding Triton values. A kernel may pass these tuples to functions, but must not assign
them to variables, which would convert their constants to tensors. A tuple that contains both nested
tuples and leaves needs a constant among its leaves: see `compiler.compile_with_triton`.
"""

from typing import Any, NamedTuple

from graphconv.devices import Device


class Prefetch(NamedTuple):
    """The parts of a tensor that the CTAs prefetch into L2.

    The first CTAs divide the tensor's first `head_bytes` among them. Each CTA also prefetches
    `tail_bytes_per_cta` of the remainder, which a later CTA will read.
    """

    pointer: Any
    head_bytes: Any
    head_bytes_per_cta: Any
    total_bytes: Any
    tail_bytes_per_cta: Any


class KernelSettings(NamedTuple):
    """The first argument of every kernel.

    Attributes:
        use_pdl: Whether programmatic dependent launch lets the kernel start while the previous
            kernel runs. The kernel must then wait before its first memory access.
        source_digest: The digest of the kernels' source, which thus becomes part of cache keys.
    """

    use_pdl: bool
    use_int64_offsets: bool
    source_digest: str
    prefetches: tuple[Prefetch, ...]


def supports_pdl(device: Device) -> bool:
    """Return whether `device` supports programmatic dependent launch."""
    return device.capability >= 90


class PackedStride(NamedTuple):
    """Replaces the channel stride of a tensor that stores channels in blocks of `lanes`.

    Attributes:
        vector_width: The number of elements that one coalesced access may span.
        is_scattered: Whether a block is smaller than a memory sector. Adjacent threads must then
            access adjacent rows.
    """

    lanes: int
    vector_width: int
    is_scattered: bool
    block_stride: Any


class TensorView(NamedTuple):
    """A tensor as a 2-D tile addresses it: one stride per row index, and one for the column."""

    pointer: Any
    row_strides: tuple[Any, ...]
    column_stride: Any
    varies_by_row: bool
    varies_by_column: bool


class EpilogueOpParams(NamedTuple):
    """An `EpilogueOp`. `name` is the name of its activation or of its target dtype.

    `operands` and `scales` contain zero or one entry, because Triton tuples cannot contain None.
    """

    op: str
    name: str
    parameters: tuple[float, ...]
    operands: tuple[TensorView, ...]
    scales: tuple[Any, ...]


class EpilogueParams(NamedTuple):
    """`operation_count` is explicit because Triton's `len` fails on tuples that contain strings."""

    operations: tuple[EpilogueOpParams, ...]
    operation_count: int
    output: TensorView
    dtype: str


class WindowParams(NamedTuple):
    """A spatial axis along which A needs a bounds check.

    With the indices m along `m_axis` and k along `k_axis`, `m * m_step + k * k_step + origin` must
    be a multiple of `divisor`, and the quotient must be in `range(input_size)`. If `divisor`
    exceeds 1, the quotient times `input_stride` is added to A's offset.
    """

    m_axis: int
    k_axis: int
    m_step: Any
    k_step: Any
    origin: Any
    divisor: int
    input_size: Any
    input_stride: Any


class GemmParams(NamedTuple):
    """Any convolution as `out[outer, m, n] = sum over k of a[outer, m, k] * b[outer, k, n]`.

    The outer, M and K indices each run over several axes, which are listed outermost first. The
    first outer axis is the group. `a_m_strides` and the epilogue's views list the strides of the
    outer axes before those of the M axes.
    """

    outer_sizes: tuple[Any, ...]
    m_sizes: tuple[Any, ...]
    k_sizes: tuple[Any, ...]
    windows: tuple[WindowParams, ...]
    a_m_strides: tuple[Any, ...]
    a_k_strides: tuple[Any, ...]
    b_outer_strides: tuple[Any, ...]
    b_k_strides: tuple[Any, ...]
    n_size: Any
    a: Any
    b: Any
    b_n_stride: Any
    window_count: int


class TileConfig(NamedTuple):
    """The tile sizes and accumulation mode of a GEMM kernel.

    Attributes:
        preload_operands: Whether the epilogue's operands are loaded before the mainloop, which
            hides their latency.
        promote_accumulator: Whether each K step is added to the accumulator outside the tensor
            cores.
    """

    m: int
    n: int
    k: int
    is_integer: bool
    preload_operands: bool
    promote_accumulator: bool


class MainloopConfig(NamedTuple):
    """The compile-time variants of the gather GEMM kernel's mainloop.

    Attributes:
        flatten_k: Whether a K step may span several filter taps.
        is_k_divisible: Whether GEMM K is a multiple of the tile's K, so that K needs no mask.
        clamp_m_index: Whether rows past the end read the last row, so that M needs no mask.
        is_n_divisible: Whether GEMM N is a multiple of the tile's N, so that N needs no mask.
    """

    flatten_k: bool
    is_single_step: bool
    is_k_divisible: bool
    clamp_m_index: bool
    is_n_divisible: bool


class TmaTiling(NamedTuple):
    """The TMA boxes that cover the output. Each tuple has one entry per axis.

    Output `o` and filter tap `t` read A at `(o * output_step + t * tap_step + origin) /
    phase_count`, if that is an integer. A box contains outputs of one stride phase. The last two
    fields describe the tensor map of B.
    """

    box_shape: tuple[Any, ...]
    tap_counts: tuple[Any, ...]
    box_counts: tuple[Any, ...]
    output_sizes: tuple[Any, ...]
    output_steps: tuple[Any, ...]
    tap_steps: tuple[Any, ...]
    origins: tuple[Any, ...]
    phase_counts: tuple[int, ...]
    b_has_tap_axes: bool = True
    b_has_n_innermost: bool = True


class ImageOperands(NamedTuple):
    """The operands of a kernel that computes thread tiles.

    The kernel processes the filter's rows in `pass_count` passes of `ThreadTileAxis.tap_count` rows
    each, which bounds its register use and code size.
    """

    image_count: Any
    channel_count: Any
    input: Any
    image_stride: Any
    channel_stride: Any
    weight: Any
    weight_group_stride: Any
    pass_count: int


class MergedGroups(NamedTuple):
    """The bundles of one CTA. A bundle is a set of groups that forms one block-diagonal GEMM."""

    bundle_count: int
    bundle_channels: int
    group_channels: int
    weight_n_stride: Any
    weight_k_stride: Any


class ThreadTileAxis(NamedTuple):
    """One axis of a thread tile, which computes `tile_size` outputs from `input_span` inputs.

    Output `o` and filter tap `t` read the input at `(o * output_step + t * tap_step - phase) /
    divisor + origin`, if that is an integer.
    """

    tile_size: int
    input_span: int
    tap_count: int
    output_step: int
    tap_step: int
    phase: int
    divisor: int
    output_size: Any
    origin: Any
    input_size: Any
    input_stride: Any
    weight_stride: Any
