"""`SimdVector`: a numba type for a float32 SIMD vector that supports scalar-style arithmetic.

numba's auto-vectoriser fails on functions that branch on a deflector's kind or sum a variable-length series. With this
type they evaluate `SIMD_WIDTH` rays per call, on any processor that LLVM supports. The element-wise functions here also
accept a scalar float32, in Python, on the CPU and on a GPU. Their Python bodies define the scalar semantics, and the
`_emit_*` functions generate the LLVM IR that CPU kernels use.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_CPU_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# A vector spans four hardware registers, which hides arithmetic latency. Wider vectors cause register spills.
SIMD_WIDTH = 64 if "+avx512f" in _CPU_FEATURES else 32
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, SIMD_WIDTH)
_FASTMATH_FLAGS = ("contract",)


class SimdVector(types.Type):
    """The numba type of `SIMD_WIDTH` float32 values, one per ray."""

    def __init__(self) -> None:
        super().__init__("SimdVector")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SimdVector) -> None:
        super().__init__(manager, vector_type, _VECTOR)


simd_vector = SimdVector()


def fit_polynomial(function: Callable[..., Any], low: float, high: float, degree: int) -> tuple[Any, ...]:
    """Fit `function` on [low, high] by Chebyshev interpolation. Return float32 coefficients, highest power first."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, (low, high))
    return tuple(series.convert(kind=np.polynomial.Polynomial).coef[::-1].astype(np.float32))


def _cast_operand(context: Any, builder: Any, value: Any, numba_type: Any, result_type: Any) -> Any:
    """Cast a scalar `value` to float32, and broadcast it if `result_type` is a vector."""
    if numba_type == simd_vector:
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    return _emit_broadcast(builder, scalar) if result_type == simd_vector else scalar


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, SIMD_WIDTH)(ir.Undefined), scalar, _INT(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, SIMD_WIDTH)([0] * SIMD_WIDTH))


def _register_operation(function: Any, arity: int, emit: Callable[..., Any], accepts_scalars: bool = True) -> None:
    """Register `function` with numba, to compile to the instructions of `emit(builder, *values)`.

    Scalar operands are broadcast if any operand is a vector. If `accepts_scalars` is false, calls with only scalar
    operands keep numba's implementation.
    """

    def infer_result_type(*numba_types: Any) -> Any:
        if all(isinstance(numba_type, SimdVector | types.Float | types.Integer) for numba_type in numba_types):
            return simd_vector if simd_vector in numba_types else types.float32 if accepts_scalars else None
        return None

    typers = {
        1: lambda a: infer_result_type(a),
        2: lambda a, b: infer_result_type(a, b),
        4: lambda a, b, c, d: infer_result_type(a, b, c, d),
    }
    type_callable(function)(lambda context: typers[arity])

    def emit_operation(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        typed_values = zip(values, signature.args, strict=True)
        return emit(
            builder,
            *(_cast_operand(context, builder, *typed_value, signature.return_type) for typed_value in typed_values),
        )

    vector_signatures = (
        [(SimdVector,)]
        if arity == 1
        else [(SimdVector, SimdVector), (SimdVector, types.Number), (types.Number, SimdVector)]
    )
    for numba_types in [(types.Any,) * arity] if accepts_scalars else vector_signatures:
        lower_builtin(function, *numba_types)(emit_operation)


def _build_arithmetic_emitter(name: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=_FASTMATH_FLAGS)


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    for _prefix in ("", "i"):
        _register_operation(
            getattr(operator, _prefix + _name), 2, _build_arithmetic_emitter(_instruction), accepts_scalars=False
        )


def _build_constant(reference: Any, value: float, element_type: Any = _FLOAT) -> Any:
    """Build an LLVM constant: a vector if `reference` is one, otherwise a scalar."""
    scalar = element_type(float(value) if element_type is _FLOAT else value)
    return ir.VectorType(element_type, SIMD_WIDTH)([scalar] * SIMD_WIDTH) if reference.type == _VECTOR else scalar


def _call_llvm_intrinsic(builder: Any, name: str, return_type: Any, *values: Any, flags: tuple[str, ...] = ()) -> Any:
    suffix = f"v{SIMD_WIDTH}f32" if values[0].type == _VECTOR else "f32"
    signature = ir.FunctionType(return_type, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, values, fastmath=flags)


def _emit_horner(builder: Any, x: Any, coefficients: tuple[Any, ...]) -> Any:
    """Emit Horner's rule for a polynomial in `x`, with `coefficients` from the highest power down."""
    total = _build_constant(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = builder.fadd(
            builder.fmul(total, x, flags=_FASTMATH_FLAGS), _build_constant(x, coefficient), flags=_FASTMATH_FLAGS
        )
    return total


def sqrt(x: Any) -> Any:
    """Return the float32 square root, element-wise."""
    return np.sqrt(np.float32(x))


def select_less(a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` where a < b and `if_false` elsewhere, without branching."""
    return np.float32(if_true if a < b else if_false)


def maximum(x: Any, floor: Any) -> Any:
    """Return the element-wise maximum of `x` and `floor`."""
    return np.float32(max(x, floor))


def minimum(x: Any, ceiling: Any) -> Any:
    """Return the element-wise minimum of `x` and `ceiling`."""
    return np.float32(min(x, ceiling))


def log2(x: Any) -> Any:
    """Return the base-2 logarithm of a positive, normal `x`, accurate to 1e-7."""
    return np.log2(np.float32(x))


def exp2(x: Any) -> Any:
    """Return 2^x for `x` from -126 to 127, with a relative error of 2e-7."""
    return np.exp2(np.float32(x))


_SQRT_HALF_BITS = int(np.float32(0.5**0.5).view(np.int32))
_LOG2_SERIES = fit_polynomial(lambda f: np.log2(1 + f) / f, 0.5**0.5 - 1, 2**0.5 - 1, 7)
_EXP2_SERIES = fit_polynomial(np.exp2, -0.5, 0.5, 5)


def _emit_log2(builder: Any, x: Any) -> Any:
    """Emit log2 by splitting x into 2^exponent · (1 + f), with 1 + f between √½ and √2."""
    mantissa_bits = _build_constant(x, 23, _INT)
    bits = builder.bitcast(x, mantissa_bits.type)
    exponent = builder.ashr(builder.sub(bits, _build_constant(x, _SQRT_HALF_BITS, _INT)), mantissa_bits)
    f = builder.fsub(
        builder.bitcast(builder.sub(bits, builder.shl(exponent, mantissa_bits)), x.type), _build_constant(x, 1)
    )
    mantissa_log = builder.fmul(_emit_horner(builder, f, _LOG2_SERIES), f, flags=_FASTMATH_FLAGS)
    return builder.fadd(mantissa_log, builder.sitofp(exponent, x.type), flags=_FASTMATH_FLAGS)


def _emit_exp2(builder: Any, x: Any) -> Any:
    """Emit exp2. Adding 1.5 · 2²³ rounds x to an integer, which then occupies the low mantissa bits."""
    mantissa_bits, rounding_offset = _build_constant(x, 23, _INT), _build_constant(x, 1.5 * 2**23)
    shifted = builder.fadd(x, rounding_offset)
    mantissa = _emit_horner(builder, builder.fsub(x, builder.fsub(shifted, rounding_offset)), _EXP2_SERIES)
    exponent = builder.shl(builder.bitcast(shifted, mantissa_bits.type), mantissa_bits)
    return builder.bitcast(builder.add(builder.bitcast(mantissa, mantissa_bits.type), exponent), x.type)


def _emit_select_less(builder: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), if_true, if_false)


_register_operation(sqrt, 1, lambda builder, x: _call_llvm_intrinsic(builder, "sqrt", x.type, x))
_register_operation(select_less, 4, _emit_select_less)
_register_operation(maximum, 2, lambda builder, x, floor: _emit_select_less(builder, floor, x, x, floor))
_register_operation(minimum, 2, lambda builder, x, ceiling: _emit_select_less(builder, x, ceiling, x, ceiling))
_register_operation(log2, 1, _emit_log2)
_register_operation(exp2, 1, _emit_exp2)


def zero_like(x: Any) -> Any:
    """Return zero: a vector if `x` is one, otherwise a float32."""
    return np.float32(0)


_register_operation(zero_like, 1, lambda builder, x: _build_constant(x, 0))


def truncate(x: Any) -> Any:
    """Round towards zero, and return the result as float32."""
    return np.float32(int(x))


def _emit_integer_cast(builder: Any, x: Any) -> Any:
    return builder.fptosi(x, _build_constant(x, 0, _INT).type)


_register_operation(truncate, 1, lambda builder, x: builder.sitofp(_emit_integer_cast(builder, x), x.type))


def load_pair(values: Any, index: Any) -> Any:
    """Return (values[index], values[index + 1]) of a contiguous float32 array.

    `index` is an integer below 2²⁴ stored as float32, or a vector of them.
    """
    return values[int(index)], values[int(index) + 1]


@type_callable(load_pair)
def _infer_load_pair_type(context: Any) -> Any:
    return lambda values, index: types.UniTuple(simd_vector if index == simd_vector else types.float32, 2)


@lower_builtin(load_pair, types.Any, types.Any)
def _emit_load_pair(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    indices = _emit_integer_cast(builder, values[1])
    if signature.args[1] != simd_vector:
        pair = [builder.load(builder.gep(data, [builder.add(indices, _INT(k))])) for k in (0, 1)]
        return context.make_tuple(builder, signature.return_type, pair)
    # One 64-bit load per lane is faster than two hardware gathers.
    packed_pairs = ir.VectorType(ir.IntType(64), SIMD_WIDTH)(ir.Undefined)
    for lane in map(_INT, range(SIMD_WIDTH)):
        pointer = builder.gep(data, [builder.zext(builder.extract_element(indices, lane), ir.IntType(64))])
        loaded = builder.load(builder.bitcast(pointer, ir.IntType(64).as_pointer()), align=4)
        packed_pairs = builder.insert_element(packed_pairs, loaded, lane)
    floats = builder.bitcast(packed_pairs, ir.VectorType(_FLOAT, 2 * SIMD_WIDTH))
    masks = (ir.VectorType(_INT, SIMD_WIDTH)(list(range(k, 2 * SIMD_WIDTH, 2))) for k in (0, 1))
    pair = [builder.shuffle_vector(floats, floats, mask) for mask in masks]
    return context.make_tuple(builder, signature.return_type, pair)


def is_any_less(x: Any, bound: Any) -> Any:
    """Return whether x < bound in any lane, so that the caller can skip a branch that no ray takes."""
    return x < bound


@type_callable(is_any_less)
def _infer_is_any_less_type(context: Any) -> Any:
    return lambda x, bound: types.boolean


@lower_builtin(is_any_less, types.Any, types.Any)
def _emit_is_any_less(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    numba_type = signature.args[0]
    x, bound = (
        _cast_operand(context, builder, *typed_value, numba_type)
        for typed_value in zip(values, signature.args, strict=True)
    )
    is_less = builder.fcmp_ordered("<", x, bound)
    if numba_type != simd_vector:
        return is_less
    return builder.icmp_unsigned("!=", builder.bitcast(is_less, ir.IntType(SIMD_WIDTH)), ir.IntType(SIMD_WIDTH)(0))


def _emit_vector_pointer(context: Any, builder: Any, numba_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(numba_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), _VECTOR.as_pointer())


@intrinsic
def load_vector(typing_context: Any, array: Any, index: Any) -> Any:
    """Load `SIMD_WIDTH` values from a contiguous float32 `array` at a flat `index`, without bounds checks."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_emit_vector_pointer(context, builder, array, *values), align=4)

    return simd_vector(array, types.intp), emit


@intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """Store the vector `value` in a contiguous float32 `array` at a flat `index`, without bounds checks."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _emit_vector_pointer(context, builder, array, *values[:2]), align=4)

    return types.void(array, types.intp, simd_vector), emit


@intrinsic
def reduce_min_max(typing_context: Any, x: Any) -> Any:
    """Return (minimum, maximum) over the elements of the vector `x`, none of which may be NaN."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        extrema = [
            _call_llvm_intrinsic(builder, f"vector.reduce.{reduction}", _FLOAT, values[0], flags=("nnan",))
            for reduction in ("fmin", "fmax")
        ]
        return context.make_tuple(builder, signature.return_type, extrema)

    return types.UniTuple(types.float32, 2)(simd_vector), emit
