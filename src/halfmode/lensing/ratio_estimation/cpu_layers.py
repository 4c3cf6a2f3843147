"""Fused float32 inference of a trained network's small layers on a CPU.

torch reaches a fraction of the processor's peak speed on them, because it writes each layer's feature maps for the full
batch to memory. Here `SIMD_WIDTH` batch elements form one `SimdVector`, and pass through all layers while they are in
the cache.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from halfmode.lensing.raytracing.compilation import jit_inline, jit_kernel
from halfmode.lensing.raytracing.simd import SIMD_WIDTH, load_vector, maximum, minimum, store_vector, zero_like

# The number of output channels accumulated together. Their accumulators fill half of the vector registers.
CHANNEL_BLOCK_SIZE = SIMD_WIDTH // 16
_THREE, _SIXTH = np.float32(3), np.float32(1 / 6)


class _FusedLayer(NamedTuple):
    """A convolution with its batch norm folded in, and an optional hard swish. A dense layer is a 1×1 convolution.

    `weights` has shape (output blocks, rows, columns, input channels, `CHANNEL_BLOCK_SIZE`).
    """

    weights: np.ndarray
    bias: np.ndarray
    stride: int
    hardswish: bool


def run_fused_layers(layers: nn.Module, inputs: Tensor) -> Tensor:
    """Compute `layers(inputs)`, for dense layers or padded convolutions with batch norms and hard swishes.

    Every output channel count must be a multiple of 4. In training mode, with gradients enabled or on a GPU, torch runs
    the layers.
    """
    if next(_iterate_leaf_modules(layers)).training or torch.is_grad_enabled() or not inputs.is_cpu:
        return layers(inputs)
    fused_layers = tuple(_iterate_fused_layers(layers))
    is_dense = isinstance(next(_iterate_leaf_modules(layers)), nn.Linear)
    feature_maps = inputs.reshape(-1, 1, 1, inputs.shape[-1]) if is_dense else inputs.permute(0, 2, 3, 1)
    shapes = [feature_maps.shape[1:]]
    for layer in fused_layers:
        shapes.append(
            torch.Size([*(-(-side_length // layer.stride) for side_length in shapes[-1][:2]), len(layer.bias)])
        )
    # torch aligns its allocations to cache lines, and numba does not.
    buffers = tuple(torch.zeros(*shape, SIMD_WIDTH).numpy() for shape in shapes)
    output = torch.empty(len(feature_maps), *shapes[-1])
    _run_layers(fused_layers, buffers, feature_maps.float().flatten(1).contiguous().numpy(), output.flatten(1).numpy())
    return output.view(*inputs.shape[:-1], -1) if is_dense else output.permute(0, 3, 1, 2)


def _iterate_leaf_modules(layers: nn.Module) -> Iterator[nn.Module]:
    return (module for module in layers.modules() if not isinstance(module, nn.Sequential))


def _iterate_fused_layers(layers: nn.Module) -> Iterator[_FusedLayer]:
    """Yield each convolution or dense layer, fused with the batch norm and the hard swish that follow it."""
    groups: list[list[Any]] = []
    for module in _iterate_leaf_modules(layers):
        if isinstance(module, nn.Conv2d | nn.Linear):
            groups.append([module])
        elif isinstance(module, nn.BatchNorm2d | nn.Hardswish):
            groups[-1].append(module)
        elif not isinstance(module, nn.Identity):
            raise TypeError(f"layers contains {module}, which has no fused CPU kernel")
    for linear_layer, *subsequent_modules in groups:
        weights, bias = linear_layer.weight, linear_layer.bias
        for norm in (module for module in subsequent_modules if isinstance(module, nn.BatchNorm2d)):
            statistics: Any = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            weights, bias = fuse_conv_bn_weights(weights, bias, *statistics)
        weights, stride = (weights, linear_layer.stride[0]) if weights.ndim == 4 else (weights[..., None, None], 1)
        packed_weights = weights.detach().unflatten(0, (-1, CHANNEL_BLOCK_SIZE)).permute(0, 3, 4, 2, 1).contiguous()
        yield _FusedLayer(
            packed_weights.numpy(),
            bias.detach().numpy(),
            stride,
            any(isinstance(module, nn.Hardswish) for module in subsequent_modules),
        )


@jit_kernel
def _run_layers(layers: Any, buffers: Any, inputs: Any, output: Any) -> None:
    """Apply `layers` to the rows of `inputs`, `SIMD_WIDTH` at a time, and write the rows of `output`.

    `buffers` store the feature maps before and after each layer: (rows, columns, channels, `SIMD_WIDTH`).
    """
    input_buffer, output_buffer = buffers[0].reshape(-1, SIMD_WIDTH), buffers[-1].reshape(-1, SIMD_WIDTH)
    for start in range(0, len(inputs), SIMD_WIDTH):
        element_count = min(SIMD_WIDTH, len(inputs) - start)
        _copy_transposed(inputs[start : start + element_count], input_buffer)
        for index in range(len(layers)):
            _convolve(layers[index], buffers[index], buffers[index + 1])
        _copy_transposed(output_buffer[:, :element_count], output[start : start + element_count])


@jit_inline
def _copy_transposed(values: Any, output: Any) -> None:
    """Copy the transpose of `values` to `output`, in blocks of one cache line."""
    row_count, column_count = values.shape
    for block_start in range(0, row_count, 16):
        for column in range(column_count):
            for row in range(block_start, min(block_start + 16, row_count)):
                output[np.uintp(column), np.uintp(row)] = values[np.uintp(row), np.uintp(column)]


@jit_inline
def _apply_activation(x: Any, hardswish: Any) -> Any:
    return x * minimum(maximum(x + _THREE, 0), 6) * _SIXTH if hardswish else x


@jit_kernel
def _convolve(layer: Any, feature_maps: Any, output: Any) -> None:
    """Apply `layer` to `feature_maps` (rows, columns, channels, `SIMD_WIDTH`) with zero padding, and write `output`."""
    row_count, column_count, channel_count = feature_maps.shape[:3]
    kernel_size, weights, zero = layer.weights.shape[1], layer.weights.ravel(), zero_like(load_vector(feature_maps, 0))
    for row in range(output.shape[0]):
        for column in range(output.shape[1]):
            origin_row, origin_column = row * layer.stride - kernel_size // 2, column * layer.stride - kernel_size // 2
            # Taps on the padding are skipped. The taps of one kernel row are contiguous in memory.
            skipped_columns = max(-origin_column, 0)
            run_length = (min(kernel_size, column_count - origin_column) - skipped_columns) * channel_count
            for channel in range(0, output.shape[2], CHANNEL_BLOCK_SIZE):
                sum0 = sum1 = sum2 = sum3 = zero
                for tap_row in range(max(-origin_row, 0), min(kernel_size, row_count - origin_row)):
                    offset = ((origin_row + tap_row) * column_count + origin_column + skipped_columns) * channel_count
                    tap_offset = (
                        (channel // CHANNEL_BLOCK_SIZE * kernel_size + tap_row) * kernel_size + skipped_columns
                    ) * channel_count
                    for k in range(run_length):
                        x, weight_index = (
                            load_vector(feature_maps, (offset + k) * SIMD_WIDTH),
                            np.uintp((tap_offset + k) * CHANNEL_BLOCK_SIZE),
                        )
                        sum0, sum1 = sum0 + x * weights[weight_index], sum1 + x * weights[weight_index + np.uintp(1)]
                        if CHANNEL_BLOCK_SIZE == 4:
                            sum2, sum3 = (
                                sum2 + x * weights[weight_index + np.uintp(2)],
                                sum3 + x * weights[weight_index + np.uintp(3)],
                            )
                offset = (row * output.shape[1] + column) * output.shape[2] + channel
                for k, total in enumerate((sum0, sum1, sum2, sum3)):
                    if k < CHANNEL_BLOCK_SIZE:
                        store_vector(
                            output,
                            (offset + k) * SIMD_WIDTH,
                            _apply_activation(total + layer.bias[channel + k], layer.hardswish),
                        )
