"""The epilogue that all kernels share: `load_operands`, `apply_epilogue` and `store_output`.

A tile is addressed by `row`, a tuple with one index per entry of `TensorView.row_strides`, and by
`column`. The indices and their masks broadcast to the tile's shape.
"""

from types import ModuleType
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from graphconv.engines.triton.kernel_params import EpilogueOpParams, EpilogueParams, TensorView
from graphconv.engines.triton.kernels import math_functions
from graphconv.engines.triton.kernels.access import load_tile, store_tile
from graphconv.engines.triton.kernels.indexing import compute_axis_offset, compute_offset
from graphconv.graph.activations import ACTIVATIONS

# Triton code may reference a global module, but not a global dictionary.
_FORMULAS = ModuleType("formulas")
vars(_FORMULAS).update({name: triton.jit(entry.formula) for name, entry in ACTIVATIONS.items()})


@triton.constexpr_function
def _get_formula(name: str) -> Any:
    return getattr(_FORMULAS, name)


@triton.constexpr_function
def get_triton_dtype(name: str) -> Any:
    return getattr(tl, name)


@triton.jit
def compute_pointers(
    view: TensorView, row: tl.tuple, column: tl.tensor, row_mask: tl.tensor, column_mask: tl.tensor
) -> Any:
    """Return pointers and a mask without broadcasting, so a bias is read once for all rows."""
    pointers = view.pointer
    if len(view.row_strides) > 0:
        pointers += compute_offset(row, view.row_strides)
    if not view.varies_by_column:
        return pointers, row_mask
    elif view.varies_by_row:
        return pointers + compute_axis_offset(column, view.column_stride), row_mask & column_mask
    else:
        return pointers + compute_axis_offset(column, view.column_stride), column_mask


@triton.jit
def load_operands(
    epilogue: EpilogueParams,
    row: tl.tuple,
    column: tl.tensor,
    row_mask: tl.tensor,
    column_mask: tl.tensor,
) -> Any:
    """Return one value per operation: its tensor operand, or a placeholder if it has none.

    Calling this before the mainloop hides the latency of the loads.
    """
    operands = ()
    for index in tl.static_range(epilogue.operation_count):
        if len(epilogue.operations[index].operands) == 0:
            operands = operands + (tl.full((), 0, tl.int1),)
        else:
            operand = _load_view(
                epilogue.operations[index].operands[0], row, column, row_mask, column_mask
            )
            operands = operands + (operand,)
    return operands


@triton.jit
def _load_view(
    view: TensorView, row: tl.tuple, column: tl.tensor, row_mask: tl.tensor, column_mask: tl.tensor
) -> Any:
    pointers, mask = compute_pointers(view, row, column, row_mask, column_mask)
    return load_tile(pointers, mask, view.column_stride, None)


@triton.jit
def apply_epilogue(epilogue: EpilogueParams, value: tl.tensor, operands: tl.tuple) -> Any:
    """Run the operations on an accumulator tile. `operands` comes from `load_operands`."""
    if epilogue.operation_count > 0:
        value = value.to(get_triton_dtype(epilogue.dtype))
    for index in tl.static_range(epilogue.operation_count):
        value = _apply_operation(epilogue.operations[index], value, operands[index])
    return value


@triton.jit
def store_output(
    output: TensorView,
    value: tl.tensor,
    row: tl.tuple,
    column: tl.tensor,
    row_mask: tl.tensor,
    column_mask: tl.tensor,
) -> None:
    """Round a tile to the dtype of `output`, and store it."""
    pointers, mask = compute_pointers(output, row, column, row_mask, column_mask)
    store_tile(pointers, _round_to(value, pointers.dtype.element_ty), mask, output.column_stride)


@triton.jit
def _apply_operation(operation: EpilogueOpParams, value: tl.tensor, operand: tl.tensor) -> Any:
    if operation.op == "apply":
        return _get_formula(operation.name)(
            tl.constexpr(math_functions), value, *operation.parameters
        )
    elif operation.op == "cast":
        return _round_to(value, get_triton_dtype(operation.name)).to(value.dtype)
    else:
        if operand.dtype == tl.int8:
            # Triton hoists a layout change above an integer extension, but not above a conversion.
            operand = operand.to(tl.int32)
        if len(operation.operands) == 0:
            other = operation.scales[0]
        elif len(operation.scales) == 0:
            other = operand.to(value.dtype)
        else:
            other = operand.to(value.dtype) * operation.scales[0]
        if operation.op == "add":
            return value + other
        elif operation.op == "mul":
            return value * other
        else:
            return value / other


@triton.jit
def _round_to(value: tl.tensor, dtype: tl.constexpr) -> Any:
    """Convert to `dtype`. Integer dtypes round ties away from zero, saturate, and map NaN to 0."""
    if dtype.is_int() and value.dtype != dtype:
        if dtype == tl.int32 or value.dtype == tl.float64:
            value = libdevice.double2int_rz(_add_rounding_bias(value.to(tl.float64)))
        else:
            value = _add_rounding_bias(value.to(tl.float32))
        if dtype == tl.int8:
            value = truncate_to_int8(value.to(tl.float32))
    return value.to(dtype)


@triton.jit
def truncate_to_int8(value: tl.tensor) -> Any:
    """From this PTX, ptxas emits one instruction to convert, saturate and pack two values."""
    return tl.inline_asm_elementwise(
        """{
        .reg .s32 a, b, c, d;
        cvt.rzi.s32.f32 a, $1; cvt.rzi.s32.f32 b, $2; cvt.rzi.s32.f32 c, $3; cvt.rzi.s32.f32 d, $4;
        cvt.pack.sat.s8.s32.b32 d, d, c, 0; cvt.pack.sat.s8.s32.b32 $0, b, a, d;
        }""",
        "=r,f,f,f,f", [value], tl.int8, is_pure=True, pack=4,
    )  # fmt: skip


@triton.jit
def _add_rounding_bias(value: tl.tensor) -> Any:
    """Add the signed predecessor of 0.5, so that truncation rounds to nearest.

    Adding exactly 0.5 would round the predecessor of 0.5 up to 1.
    """
    bias: tl.constexpr = 0.5 - 2.0 ** -(value.dtype.fp_mantissa_width + 2)
    return value + libdevice.copysign(tl.full(value.shape, bias, value.dtype), value)
