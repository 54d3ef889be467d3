"""Extension of recorded problems to other batch sizes."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from graphconv.errors import UnsupportedError
from graphconv.graph import ConvKind, Problem, TensorDesc
from graphconv.graph.packed import PackedDesc
from graphconv.graph.tensor import compute_dense_strides
from graphconv.workloads.parse_context import ParseContext


def extend_to_batch_sizes(context: ParseContext) -> None:
    """Add each workload at each of the context's batch sizes. The recorded ones are kept."""
    batch_sizes = context.get_batch_sizes()
    workloads = {(workload.problem, workload.options): workload for workload in context.workloads}
    # A recording of several batch sizes repeats each layer, which is extended only once.
    layers = {}
    for workload in context.workloads:
        try:
            key = tuple(_iter_rebatched(workload.problem, 2)), workload.options
        except UnsupportedError as error:
            context.warn(f"{workload.name} is not extended to other batch sizes: {error}")
        else:
            layers[key] = workload
    context.check_expanded_count(len(layers) * len(batch_sizes))
    for workload, batch in product(layers.values(), batch_sizes):
        for problem in _iter_rebatched(workload.problem, batch):
            workloads.setdefault((problem, workload.options), replace(workload, problem=problem))
    context.check_expanded_count(len(workloads))
    context.workloads = list(workloads.values())


def _iter_rebatched(problem: Problem, batch: int) -> Iterator[Problem]:
    """Yield `problem` at `batch`, once for each interpretation of its epilogue operands."""
    if not problem.x.size or not problem.y.size:
        raise UnsupportedError("an empty tensor has no strides")
    output = problem.output
    a = _rebatch_tensor(problem.a, batch)
    if problem.kind is ConvKind.WGRAD:
        b = _rebatch_tensor(problem.b, batch)
        yield replace(problem, inputs=(a, b, *problem.epilogue_inputs))
        return
    alternatives = []
    for operand in problem.epilogue_inputs:
        is_batched = operand.shape[0] > 1 or operand.shape == output.shape
        # At batch 1, a bias and a residual have the same shape if the output has one pixel.
        is_broadcast = not is_batched or (operand.shape[0] == 1 and output.size == output.shape[1])
        alternatives.append(
            [operand] * is_broadcast + [_rebatch_tensor(operand, batch)] * is_batched
        )
    for operands in product(*alternatives):
        yield replace(
            problem, inputs=(a, problem.b, *operands), output=_rebatch_tensor(output, batch)
        )


def _rebatch_tensor(tensor: TensorDesc, batch: int) -> TensorDesc:
    shape = (batch, *tensor.shape[1:])
    if isinstance(tensor, PackedDesc):
        return PackedDesc(shape, tensor.dtype, tensor.lanes, tensor.alignment)
    strides = tensor.strides
    if tensor.shape[0] == 1:
        # The batch stride was not recorded, so samples are assumed to be adjacent.
        spans = (size * abs(stride) for size, stride in zip(tensor.shape, strides, strict=True))
        strides = (max(1, *spans), *strides[1:])
    elif strides[0] and abs(strides[0]) < max(map(abs, strides)):
        if not tensor.is_dense_in(tensor.order):
            raise UnsupportedError(f"{tensor} is not dense, and its batch axis is not outermost")
        strides = compute_dense_strides(shape, tensor.order)
    return TensorDesc(shape, tensor.dtype, strides, tensor.alignment).canonical()
