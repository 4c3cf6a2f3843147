"""Tensor operations on image batches: filters, continuous selection, input channels, symmetries and noise estimates.

The selection functions are continuous in the pixel values, so that a rounding error cannot flip a discrete choice and
change a likelihood. A threshold becomes a narrow linear ramp, and both outcomes of a near tie for the maximum are
evaluated and averaged with weights.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from halfmode.imaging.noise import compute_noise_variance

# Values within this relative distance of the maximum are tied with it. Rounding errors are 1,000 times smaller.
TIE_TOLERANCE = 5e-4

DIHEDRAL_TRANSFORM_COUNT = 8
# The bits of a transform index.
_FLIPS_COLUMNS, _FLIPS_ROWS, _TRANSPOSES = 1, 2, 4

CHANNEL_COUNT = 4

PIXELS_IN_CACHE = 320_000

NOISE_BLOCK_SIZE = 10


def apply_in_chunks(function: Callable[..., Tensor], images: Tensor, *other_tensors: Tensor) -> Tensor:
    """Compute `function(images, *other_tensors)`; on a CPU in chunks whose temporaries fit in the cache."""
    chunk_size = max(1, PIXELS_IN_CACHE // images[0].numel()) if images.is_cpu else len(images)
    chunks = zip(*(tensor.split(chunk_size) for tensor in (images, *other_tensors)), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks])


def build_pixel_coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (x, y) coordinates of each pixel, in pixels from the image centre."""
    axis = torch.arange(images.shape[-1], device=images.device) - (images.shape[-1] - 1) / 2
    return axis.expand(len(axis), -1), axis[:, None].expand(-1, len(axis))


def compute_box_sum(images: Tensor) -> Tensor:
    """Sum each pixel's 3×3 neighbourhood, with zero padding."""
    padded = pad(images, (1, 1, 1, 1))
    row_sums = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    return row_sums[..., :-2] + row_sums[..., 1:-1] + row_sums[..., 2:]


def bin_pixels(images: Tensor) -> Tensor:
    """Average each 2×2 block. On a CPU, torch's `avg_pool2d` is several times slower."""
    cropped = images[:, : images.shape[1] // 2 * 2, : images.shape[2] // 2 * 2]
    row_sums = cropped[:, ::2] + cropped[:, 1::2]
    return (row_sums[..., ::2] + row_sums[..., 1::2]).div_(4)


def compute_soft_threshold_mask(values: Tensor, threshold: float, width: float) -> Tensor:
    """Return 0 below `threshold` and 1 above it, with a linear transition over `width`."""
    return ((values - threshold) / width + 0.5).clamp(0, 1)


def find_top_three(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's three largest values and their indices, each (row_count, 3).

    Unlike `topk`, it takes the first of equal values on every device.
    """
    remaining, maxima = values.clone(), []
    for _ in range(3):
        maxima.append(remaining.max(1, keepdim=True))
        remaining.scatter_(1, maxima[-1].indices, -torch.inf)
    return torch.cat([maximum.values for maximum in maxima], 1), torch.cat([maximum.indices for maximum in maxima], 1)


def compute_runner_up_weight(top_values: Tensor) -> Tensor:
    """Weight the second largest of each row of `top_values` (row_count, 3): 0.5 in an exact tie, 0 with no tie."""
    floor = torch.maximum(top_values[:, 2], top_values[:, 0] - TIE_TOLERANCE * top_values[:, 0].abs())
    margins = (top_values[:, :2] - floor[:, None]).clamp_min(0)
    return margins[:, 1] / margins.sum(1).clamp_min(torch.finfo(top_values.dtype).tiny)


def apply_signed_log(values: Tensor) -> Tensor:
    """Compute sign(x) ln(1 + |x|), which has the asymptotes of asinh and is much faster."""
    return values.abs().add_(1).log_().copysign_(values)


def compute_peak_values(images: Tensor, background: Tensor) -> Tensor:
    """Return each image's maximum, or its `background` noise rms if that is larger."""
    return torch.maximum(images.amax((-2, -1)), background)


def build_input_channels(padded: Tensor, peak: Tensor, background: Tensor, exposure: Tensor) -> Tensor:
    """Map `padded` (..., rows + 2, columns + 2) to the network's input channels (..., rows, columns, 4).

    The channels are the pixels and their high-pass component, each scaled by the noise and by `peak`, so that both
    faint arcs and small perturbations of bright arcs are resolved. The other arguments broadcast against `padded`.
    """
    row_sums = (padded[..., :-2, :] + padded[..., 2:, :]).add_(padded[..., 1:-1, :], alpha=2)
    low_pass = (row_sums[..., :-2] + row_sums[..., 2:]).add_(row_sums[..., 1:-1], alpha=2).div_(16)
    pixels = padded[..., 1:-1, 1:-1]
    high_pass = pixels - low_pass
    channels = (
        apply_signed_log(pixels * (0.2 / background)).mul_(0.3),
        pixels * (2 / peak),
        apply_signed_log(compute_noise_variance(low_pass, background, exposure).rsqrt_().mul_(high_pass)).mul_(0.4),
        high_pass * (8 / peak),
    )
    return torch.stack(channels, -1)


def apply_dihedral_transform(images: Tensor, transform_index: int, rows_axis: int = -2) -> Tensor:
    """Apply one of the square's 8 symmetries; index 0 is the identity. The column axis is `rows_axis` + 1."""
    axes = (_FLIPS_COLUMNS, rows_axis + 1), (_FLIPS_ROWS, rows_axis)
    flipped = images.flip([axis for bit, axis in axes if transform_index & bit])
    return flipped.transpose(rows_axis, rows_axis + 1).contiguous() if transform_index & _TRANSPOSES else flipped


def transform_offsets(x: Tensor, y: Tensor, transform_index: int) -> tuple[Tensor, Tensor]:
    """Map offsets (x, y) from the image centre as `apply_dihedral_transform` maps the pixels."""
    x, y = (-x if transform_index & _FLIPS_COLUMNS else x), (-y if transform_index & _FLIPS_ROWS else y)
    return (y, x) if transform_index & _TRANSPOSES else (x, y)


def measure_noise(images: Tensor, quantile: float = 0.25) -> tuple[Tensor, Tensor]:
    """Estimate each image's background noise rms, and the correlation between adjacent pixels.

    Only blocks whose variance is below about 1.5 times its `quantile` contribute. Second differences remove smooth
    light. At a lag of 3 pixels they measure the uncorrelated variance, and their deficit at lag 1 gives the
    correlation.
    """
    block_size = min(NOISE_BLOCK_SIZE, images.shape[-1] - 6)
    region_size = (images.shape[-1] - 6) // block_size * block_size
    start = (images.shape[-1] - region_size) // 2

    def get_shifted_region(row_shift: int, column_shift: int) -> Tensor:
        row, column = start + row_shift, start + column_shift
        return images[:, row : row + region_size, column : column + region_size]

    def compute_block_variances(lag: int) -> Tensor:
        doubled_centre = 2 * get_shifted_region(0, 0)
        along_x = get_shifted_region(0, -lag) + get_shifted_region(0, lag) - doubled_centre
        along_y = get_shifted_region(-lag, 0) + get_shifted_region(lag, 0) - doubled_centre
        squares = along_x**2 + along_y**2
        block_sums = squares.unflatten(1, (-1, block_size)).sum(2).unflatten(2, (-1, block_size)).sum(3)
        return block_sums.flatten(1) / (12 * block_size**2)

    lag3_variance, lag1_variance = compute_block_variances(3), compute_block_variances(1)
    total_variance = lag3_variance + lag1_variance
    # Blocks with a non-finite pixel or with zero variance are ignored.
    total_variance = torch.where((lag3_variance > 0) & total_variance.isfinite(), total_variance, torch.nan)
    threshold = _compute_low_quantile(total_variance, quantile)[:, None]
    block_weights = (1 - compute_soft_threshold_mask(total_variance / threshold, 1.5, 0.02)).nan_to_num(0.0)
    lag3_variance, lag1_variance = (
        torch.where(block_weights > 0, block_weights * variance, 0).sum(1) / block_weights.sum(1)
        for variance in (lag3_variance, lag1_variance)
    )
    return lag3_variance.sqrt(), 0.85 * (1 - lag1_variance / lag3_variance)


def subtract_sky(images: Tensor) -> Tensor:
    """Subtract each image's 5th percentile, so that later steps are invariant to a constant sky level."""
    sample = images[:, ::3, ::3].flatten(1).nan_to_num(torch.nan, torch.nan, torch.nan)
    return images - _compute_low_quantile(sample, 0.05).nan_to_num(0.0)[:, None, None]


def measure_nyquist_noise(images: Tensor) -> Tensor:
    """Estimate the noise rms at the Nyquist frequency, which a PSF suppresses, from the 1st percentile of blocks."""
    order = min(4, images.shape[-1] // 4)
    squares = images.diff(order, 1).diff(order, 2).square_() / math.comb(2 * order, order) ** 2
    block_variances = compute_box_sum(bin_pixels(squares))[:, 1:-1, 1:-1].flatten(1) / 9
    return _compute_low_quantile(torch.where(block_variances > 0, block_variances, torch.nan), 0.01).sqrt()


def _compute_low_quantile(values: Tensor, quantile: float) -> Tensor:
    """Compute `nanquantile` of each row, with a partial sort of only the lowest values."""
    column_count = values.shape[1]
    lowest = values.topk(min(math.ceil(quantile * column_count) + 1, column_count), largest=False).values
    rank = (quantile * (column_count - 1 - values.isnan().sum(1, keepdim=True))).clamp_min(0)
    return torch.lerp(lowest.gather(1, rank.long()), lowest.gather(1, rank.ceil().long()), rank.frac())[:, 0]
