"""The priority rules that the gather and TMA GEMM kernels share."""

from functools import lru_cache

from graphconv.engines.base import MEMORY_BOUND_K
from graphconv.engines.priority import LayerTraits, Priority, Tier
from graphconv.engines.triton.geometry import ImplicitGemm
from graphconv.engines.triton.iteration_space import SECTOR_BYTES
from graphconv.engines.triton.tiles import COMPUTE_BOUND_K, DEEP_PIPELINE_K, GemmShape
from graphconv.graph import DType, PackedDesc

# Above this GEMM K, a wgrad's mainloop dominates, so load width outweighs the split-K reduction.
LARGE_WGRAD_K = 16384


@lru_cache(maxsize=1)
def get_gemm_shape(layer: LayerTraits) -> GemmShape:
    return GemmShape.from_gemm(ImplicitGemm.from_problem(layer.problem).coalesce_dims())


def get_gemm_priority(layer: LayerTraits, is_repacked: bool, kernel_order: int) -> Priority:
    """Order by the comparison with cuDNN, then by the preferred layout, then by `kernel_order`."""
    shape = get_gemm_shape(layer)
    tier = Tier.BEFORE_CUDNN if _is_faster_than_cudnn(layer, shape) else Tier.AFTER_CUDNN
    return Priority(tier, (is_repacked != _should_repack(layer, shape), kernel_order))


def has_contiguous_channels(layer: LayerTraits) -> bool:
    is_packed = isinstance(layer.problem.a, PackedDesc)
    return not is_packed and (layer.is_channels_last or get_gemm_shape(layer).has_single_pixel)


def _should_repack(layer: LayerTraits, shape: GemmShape) -> bool:
    a = layer.problem.a
    if layer.is_stem:
        # A large K amortizes padding the channels for vectorized loads.
        return shape.k > 64 and not layer.is_wgrad
    if isinstance(a, PackedDesc):
        return not layer.is_pointwise and a.lanes * shape.itemsize < SECTOR_BYTES
    if has_contiguous_channels(layer):
        return layer.needs_crsk_filter and not layer.is_pointwise
    # In channels-first layout, only pointwise layers with word-aligned planes vectorize loads.
    is_aligned = a.strides[1] * shape.itemsize % 4 == 0 and shape.itemsize > 1
    has_small_k = shape.k < 64 and not layer.problem.is_strided_dgrad
    return not (has_small_k or (layer.is_pointwise and is_aligned))


def _is_faster_than_cudnn(layer: LayerTraits, shape: GemmShape) -> bool:
    problem = layer.problem
    if not layer.cudnn_rounds_once:
        return True
    if layer.is_wgrad:
        return _is_wgrad_faster(layer, shape)
    if problem.is_strided_dgrad:
        # The gather kernel wastes no work only if the taps of a transposed layer do not overlap.
        return shape.gemm_count > problem.groups
    if problem.dtype is DType.FLOAT32:
        return layer.is_exact_float32 or shape.k <= MEMORY_BOUND_K
    # cuDNN pads unaligned channel counts slowly, and spreads NaN between small groups.
    is_irregular = problem.groups > 1 or (shape.inner_k | shape.n) % 8 or problem.is_packed
    if shape.itemsize == 1 or shape.has_single_pixel or is_irregular:
        return True
    is_plain_gemm = layer.is_pointwise and not problem.steps and not layer.is_channels_last
    if is_plain_gemm and problem.a.strides[1] % 8 == 0 and not shape.is_small(layer.device):
        # cuDNN runs this as cuBLAS would, without a transposition.
        return shape.k <= 64 and shape.n < 256
    if shape.k <= MEMORY_BOUND_K:
        return True
    return layer.device.capability >= 90 and _is_large_k_faster(layer, shape)


def _is_large_k_faster(layer: LayerTraits, shape: GemmShape) -> bool:
    """With a large K, cuDNN benefits from more tile sizes and from split-K within one kernel."""
    output, is_large = layer.problem.output, shape.is_large(layer.device)
    if shape.k > COMPUTE_BOUND_K and shape.is_small(layer.device):
        return shape.count_square_waves(layer.device) <= 1 / 8 or not layer.has_precompiled_epilogue
    has_short_rows = output.shape[-1] * output.dtype.itemsize < SECTOR_BYTES
    if is_large and not layer.is_channels_last and has_short_rows and not layer.is_pointwise:
        return False  # A TMA tile would store partial sectors.
    if shape.k > COMPUTE_BOUND_K:
        # In channels-first layout, cuDNN's result needs another pass.
        return not (is_large and layer.is_channels_last) and shape.n % 128 == 0
    if not layer.is_channels_last or not layer.has_precompiled_epilogue:
        return True
    if is_large and shape.n > 64 and not shape.fits_square_tiles:
        return False
    return shape.k < DEEP_PIPELINE_K or (shape.inner_k < shape.k and not is_large)


def _is_wgrad_faster(layer: LayerTraits, shape: GemmShape) -> bool:
    """cuDNN is fastest on dense layers with square filters, and on channels-last pointwise ones."""
    if layer.is_exact_float32:
        return True
    if layer.is_stem:
        return shape.k <= LARGE_WGRAD_K or shape.m <= 32
    has_long_filter = layer.problem.groups > 1 and shape.m > COMPUTE_BOUND_K
    return has_long_filter or (layer.is_pointwise and (shape.k <= 64 or not layer.is_channels_last))
