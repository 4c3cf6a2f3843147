"""An image encoder that concentrates its computation on the bright arcs.

Patches at the brightest positions are encoded at full resolution, and the full image at a quarter of it. Each patch
token is then updated from the mean token and the global features: source structure appears in every lensed image,
whereas a subhalo perturbs only one.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from halfmode.inference.encoders import Encoder
from halfmode.inference.stored_names import register_stored_names
from halfmode.lensing.ratio_estimation.cpu_layers import run_fused_layers
from halfmode.lensing.ratio_estimation.image_operations import (
    CHANNEL_COUNT,
    apply_dihedral_transform,
    apply_signed_log,
    bin_pixels,
    build_input_channels,
    compute_peak_values,
    compute_runner_up_weight,
    find_top_three,
    transform_offsets,
)

PATCH_COUNT, PATCH_SIZE = 8, 12
EMBEDDING_SIZE, BINNING_FACTOR = 128, 4
POSITION_FEATURE_COUNT = 6


def _build_convolution_block(
    input_channels: int, output_channels: int, stride: int = 1, normalised: bool = True
) -> nn.Module:
    """Return a 3×3 convolution, a batch norm if `normalised`, and a hard swish."""
    # On a CPU, batch norm on the largest feature maps costs as much as their convolutions.
    convolution = nn.Conv2d(input_channels, output_channels, 3, stride, 1, bias=not normalised)
    if not normalised:
        nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels) if normalised else nn.Identity(), nn.Hardswish())


def _build_mlp_layers(input_size: int, hidden_size: int, output_size: int) -> list[nn.Module]:
    return [nn.Linear(input_size, hidden_size), nn.Hardswish(), nn.Linear(hidden_size, output_size)]


def _select_patches(images: Tensor, branch_on_ties: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Choose `PATCH_COUNT` patch positions greedily: the brightest 2×2 blocks that are half a patch apart.

    A layout is one such set of positions. Each image has one layout, and with `branch_on_ties` one more for each near
    tie. The weights of an image's layouts sum to 1.

    Returns:
        Each layout's image index and weight, and its pixel rows and columns (layout_count, `PATCH_COUNT`).
    """
    cropped = images[:, : images.shape[1] // 2 * 2, : images.shape[2] // 2 * 2]
    block_maxima = torch.maximum(cropped[:, ::2], cropped[:, 1::2])
    block_maxima = torch.maximum(block_maxima[..., ::2], block_maxima[..., 1::2]).clamp_min_(1e-30)
    side_length, image_indices = block_maxima.shape[1], torch.arange(len(images), device=images.device)
    weights, flat_indices = images.new_ones(len(images)), image_indices.new_empty(len(images), 0)
    exclusion_offsets = torch.arange(-(PATCH_SIZE // 4), PATCH_SIZE // 4 + 1, device=images.device)
    for _ in range(PATCH_COUNT):
        top_values, top_indices = _find_brightest_blocks(block_maxima)
        flat_index = top_indices[:, 0]
        if branch_on_ties:
            runner_up_weight = compute_runner_up_weight(top_values)
            if len(tied_layouts := runner_up_weight.nonzero()[:, 0]):
                flat_index = torch.cat([flat_index, top_indices[tied_layouts, 1]])
                weights = torch.cat([weights * (1 - runner_up_weight), (weights * runner_up_weight)[tied_layouts]])
                image_indices, flat_indices, block_maxima = (
                    torch.cat([tensor, tensor[tied_layouts]]) for tensor in (image_indices, flat_indices, block_maxima)
                )
        flat_indices = torch.cat([flat_indices, flat_index[:, None]], 1)
        rows, columns = (
            (coordinate[:, None] + exclusion_offsets).clamp_(0, side_length - 1)
            for coordinate in (flat_index // side_length, flat_index % side_length)
        )
        block_maxima[
            torch.arange(len(block_maxima), device=images.device)[:, None, None], rows[:, :, None], columns[:, None]
        ] = 0
    return image_indices, weights, 2 * (flat_indices // side_length), 2 * (flat_indices % side_length)


def _find_brightest_blocks(block_maxima: Tensor) -> tuple[Tensor, Tensor]:
    """Return `find_top_three` of each flattened map. Only its three brightest rows are searched, for speed."""
    side_length, rows = block_maxima.shape[2], find_top_three(block_maxima.amax(2))[1]
    top_values, indices = find_top_three(
        block_maxima[torch.arange(len(block_maxima), device=block_maxima.device)[:, None], rows].flatten(1)
    )
    return top_values, rows.gather(1, indices // side_length) * side_length + indices % side_length


def _encode_positions(x: Tensor, y: Tensor, contrast: Tensor) -> Tensor:
    """Encode patch positions (in units of a typical ring radius) and each image's peak-to-noise `contrast`."""
    radius = torch.hypot(x, y) + 1e-3
    quadrupole = (x * x - y * y) / radius**2, 2 * x * y / radius**2
    return torch.stack([x, y, 5 * (radius - 1), *quadrupole, (0.5 * contrast.log() - 3)[:, None].expand_as(x)], -1)


class ArcEncoder(nn.Module):
    """Encode each image as `features` values: the mean of its patch tokens, then its global features."""

    features = 2 * EMBEDDING_SIZE

    def __init__(self) -> None:
        super().__init__()
        register_stored_names(self, position_embedding="place", global_encoder="whole")
        self.patch = nn.Sequential(
            _build_convolution_block(CHANNEL_COUNT, 32, normalised=False),
            _build_convolution_block(32, 32, 2, normalised=False),
            _build_convolution_block(32, 48),
            _build_convolution_block(48, 64, 2),
        )
        self.summary = nn.Linear(64 * (PATCH_SIZE // 4) ** 2, EMBEDDING_SIZE)
        self.position_embedding = nn.Sequential(*_build_mlp_layers(POSITION_FEATURE_COUNT, 64, EMBEDDING_SIZE))
        layers = [
            _build_convolution_block(2, 16, normalised=False),
            _build_convolution_block(16, 32, 2),
            _build_convolution_block(32, 48, 2),
            _build_convolution_block(48, EMBEDDING_SIZE, 2),
        ]
        self.global_encoder = Encoder(layers, EMBEDDING_SIZE)
        self.comparisons = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(2 * EMBEDDING_SIZE),
                *_build_mlp_layers(2 * EMBEDDING_SIZE, 2 * EMBEDDING_SIZE, EMBEDDING_SIZE),
            )
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(self.features)

    def forward(self, images: Tensor, background: Tensor, exposure: Tensor, transform_count: int = 1) -> Tensor:
        """Return features (transform_count × image_count, `features`), ordered by dihedral transform, then by image.

        `background` is the noise rms in e⁻/s, and `exposure` is in seconds. Patches are selected once and then
        transformed, which equals transforming the image if `BINNING_FACTOR` divides its side length.
        """
        peak, side_length = compute_peak_values(images, background), images.shape[1]
        scales = [value[:, None, None, None] for value in (peak, background, exposure)]
        image_indices, weights, rows, columns = _select_patches(images, branch_on_ties=not self.training)
        windows = pad(images, (PATCH_SIZE // 2,) * 4).unfold(1, PATCH_SIZE + 2, 1).unfold(2, PATCH_SIZE + 2, 1)
        patches = build_input_channels(
            windows[image_indices[:, None], rows, columns], *(scale[image_indices] for scale in scales)
        )
        patches = _stack_dihedral_transforms(patches.flatten(0, 1), transform_count)
        feature_maps = run_fused_layers(self.patch, patches).permute(0, 2, 3, 1)
        tokens = run_fused_layers(
            self.summary, feature_maps.reshape(transform_count, len(image_indices), PATCH_COUNT, -1)
        ).float()
        x, y = ((coordinate + 1 - side_length / 2) / (0.36 * side_length) for coordinate in (columns, rows))
        position_features = [
            _encode_positions(*transform_offsets(x, y, transform_index), (peak / background)[image_indices])
            for transform_index in range(transform_count)
        ]
        tokens = tokens + run_fused_layers(self.position_embedding, torch.stack(position_features))

        binned_images = bin_pixels(bin_pixels(images))
        noise_scaled = 0.3 * apply_signed_log(binned_images * (0.2 / background[:, None, None]))
        peak_scaled = binned_images * (3 / peak[:, None, None])
        global_channels = torch.stack([noise_scaled, peak_scaled], -1)
        global_channels = _stack_dihedral_transforms(global_channels, transform_count)
        global_features = run_fused_layers(self.global_encoder.layers, global_channels).float().mean((-2, -1))
        global_features = global_features.unflatten(0, (transform_count, -1))[:, image_indices]
        for norm, *mlp_layers in map(nn.Module.children, self.comparisons):
            context = (tokens.mean(2) + global_features)[:, :, None].expand_as(tokens)
            tokens = tokens + run_fused_layers(nn.Sequential(*mlp_layers), norm(torch.cat([tokens, context], -1)))
        features = self.norm(torch.cat([tokens.mean(2), global_features], -1)) * weights[:, None]
        return (
            features.new_zeros(transform_count, len(images), self.features)
            .index_add(1, image_indices, features)
            .flatten(0, 1)
        )


def _stack_dihedral_transforms(feature_maps: Tensor, transform_count: int) -> Tensor:
    """Map (batch, rows, columns, channels) to (transform_count × batch, channels, rows, columns)."""
    transformed = (apply_dihedral_transform(feature_maps, index, rows_axis=1) for index in range(1, transform_count))
    return torch.cat([feature_maps, *transformed]).permute(0, 3, 1, 2)
