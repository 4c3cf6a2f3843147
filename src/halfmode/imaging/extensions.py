"""The image extensions of a FITS, ASDF, npy or npz file. Pixels are read lazily, one window at a time."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
from astropy.io import fits

from halfmode.imaging.containers import (
    ArrayMember,
    ExtensionRole,
    detect_foreign_format,
    list_npz_members,
    open_validated_hdus,
    parse_extension_label,
    read_npz_keywords,
    translate_fits_errors,
    validate_pixel_count,
)
from halfmode.imaging.headers import Header
from halfmode.imaging.roman import open_roman_file
from halfmode.runtime.errors import InputError
from halfmode.runtime.inputs import translate_read_errors
from halfmode.runtime.outputs import StrPath

Window = tuple[slice, slice]  # (rows, columns)
Index = tuple[int | slice, ...]
FULL_WINDOW: Window = slice(None), slice(None)
# Tie-break order for extensions of one role. WebbPSF's OVERDIST includes detector effects, so it precedes OVERSAMP.
_PREFERRED_LABELS = "SCI", "IMAGE", "OVERDIST", "OVERSAMP"
_GENERIC_LABELS = "", "PRIMARY", "COMPRESSED_IMAGE"
_LABEL_BY_ROLE = {
    ExtensionRole.SCIENCE: "SCI",
    ExtensionRole.NOISE: "ERR",
    ExtensionRole.VARIANCE: "VAR",
    ExtensionRole.WEIGHT: "WHT",
}


def get_window_origin(window: Window) -> tuple[int, int]:
    """Return the (column, row) of the first pixel of `window`."""
    rows, columns = window
    return columns.start or 0, rows.start or 0


@dataclass(frozen=True, eq=False)
class ImageExtension:
    """One image or cube in a file: a FITS HDU, one band of a multi-band cube, or a NumPy array.

    `label` is its EXTNAME or npz key, and `prefix` is the label without its role suffix (VIS in VIS_RMS). Extensions
    with the same prefix describe the same pixels. `array_index` selects it from the stored array of `stored_shape`,
    with a slice for each retained axis and an integer for each dropped one.
    """

    path: Path
    hdu_index: int
    label: str
    role: ExtensionRole
    prefix: str
    header: Header
    stored_shape: tuple[int, ...]
    array_index: Index
    read_slice: Callable[[Index], np.ndarray]

    @property
    def name(self) -> str:
        return self.header.name

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(
            length
            for length, axis_index in zip(self.stored_shape, self.array_index, strict=True)
            if isinstance(axis_index, slice)
        )

    def read(self, window: Window = FULL_WINDOW, dtype: type = np.float32) -> np.ndarray:
        """Read `window` of the last two axes into a new C-ordered array of `dtype`."""
        retained_axes = [axis for axis, axis_index in enumerate(self.array_index) if isinstance(axis_index, slice)]
        index = list(self.array_index)
        index[retained_axes[-2]], index[retained_axes[-1]] = window
        row_count, column_count = (
            len(range(length)[axis_slice]) for length, axis_slice in zip(self.shape[-2:], window, strict=True)
        )
        validate_pixel_count(self.path, prod(self.shape[:-2]) * row_count * column_count)
        with translate_fits_errors(self.path), np.errstate(over="ignore", invalid="ignore"):
            return np.array(self.read_slice(tuple(index)), dtype, order="C")

    def matches_band(self, band: str) -> bool:
        """Whether `band` equals the prefix or the header's filter, ignoring case."""
        return band.upper() in (self.prefix, (self.header.filter or "").upper())

    def is_associated_with(self, image: ImageExtension) -> bool:
        """Whether both share a prefix and an EXTVER. Without a prefix, their filters must not differ either."""
        bands = {band.upper() for extension in (self, image) if (band := extension.header.filter)}
        versions = {extension.header.get("EXTVER") or 1 for extension in (self, image)}
        return self.prefix == image.prefix and len(versions) == 1 and (len(bands) < 2 or bool(self.prefix))


@dataclass(frozen=True)
class ImageFile:
    """An open file. `selected_extensions` match the selector in `file.fits[selector]`, or are all of `extensions`."""

    name: str
    extensions: Sequence[ImageExtension]
    selected_extensions: Sequence[ImageExtension]

    def select_extension(self, roles: Collection[ExtensionRole], band: str | None = None) -> ImageExtension:
        """Select one extension by role, then band, then label. Raise `InputError` if several candidates remain."""
        candidates = [extension for extension in self.selected_extensions if extension.role in roles]
        candidates = candidates or list(self.selected_extensions)
        if band is not None:
            candidates = [extension for extension in candidates if extension.matches_band(band)] or candidates
        if len({extension.header.filter for extension in candidates}) == 1:
            preferred = (
                [extension for extension in candidates if extension.label.upper() == label]
                for label in _PREFERRED_LABELS
            )
            candidates = next(filter(None, preferred), candidates)
        if len(candidates) == 1:
            return candidates[0]
        labels = [extension.label or str(extension.hdu_index) for extension in candidates]
        selector = labels[0] if len(set(labels)) == len(labels) else candidates[0].hdu_index
        bands = list(dict.fromkeys(filter(None, (extension.header.filter for extension in candidates))))
        if len(bands) > 1:
            remedy = f"give its filter, one of {', '.join(bands[:12])}, or name one"
        else:
            remedy = f"name one of {', '.join(labels[:12])}"
        raise InputError(
            f"{self.name} holds {len(candidates)} images; {remedy}, as in {candidates[0].path.name}[{selector}]"
        )

    def find_auxiliary_extensions(self, image: ImageExtension) -> list[ImageExtension]:
        """Find the noise maps, weight maps, masks and PSFs that belong to `image`.

        If several have the same role, only those between `image` and the next science image belong to it.
        """
        other_images = [
            extension
            for extension in self.extensions
            if extension.role == ExtensionRole.SCIENCE and extension is not image
        ]
        auxiliaries = [
            extension
            for extension in self.extensions
            if extension.role != ExtensionRole.SCIENCE and extension is not image
        ]
        associated = [
            extension
            for extension in auxiliaries
            if extension.is_associated_with(image) or not (other_images or extension.prefix)
        ]
        later_indices = (
            extension.hdu_index
            for extension in other_images
            if extension.hdu_index > image.hdu_index and extension.is_associated_with(image)
        )
        next_image_index = next(later_indices, self.extensions[-1].hdu_index + 1)
        role_counts = Counter(extension.role for extension in associated)
        return [
            extension
            for extension in associated
            if image.hdu_index <= extension.hdu_index < next_image_index or role_counts[extension.role] == 1
        ]


def split_extension_selector(name: StrPath) -> tuple[Path, str | None]:
    """Split `file.fits[selector]` into (path, selector). The name of an existing file is never split."""
    if not Path(name).exists() and (match := re.fullmatch(r"(.+)\[([^\[\]]+)\]", str(name))):
        return Path(match[1]), match[2]
    return Path(name), None


def open_image_file(name: StrPath, exit_stack: ExitStack) -> ImageFile:
    """Open a file until `exit_stack` closes.

    `name` may select an extension: `file.fits[WHT]`, `file.fits[2]`, `file.fits[SCI,2]` or `file.npz[key]`.
    """
    path, selector = split_extension_selector(name)
    extensions = [
        extension
        for extension in _list_extensions(path, str(name), exit_stack)
        if len(extension.shape) >= 2 and min(extension.shape) > 0
    ]
    if not extensions:
        raise InputError(f"{name} holds no image")
    if len(extensions) == 1 and extensions[0].label.upper() in _GENERIC_LABELS:
        extensions = [replace(extensions[0], role=_parse_filename_role(path) or extensions[0].role)]
    selected_extensions = (
        extensions
        if selector is None
        else [extension for extension in extensions if _matches_selector(extension, selector)]
    )
    if not selected_extensions:
        labels = ", ".join(extension.label or str(extension.hdu_index) for extension in extensions[:30])
        raise InputError(f"{path} holds no image '{selector}'; it holds {labels}")
    return ImageFile(str(name), extensions, selected_extensions)


def _list_extensions(path: Path, name: str, exit_stack: ExitStack) -> list[ImageExtension]:
    if path.suffix.lower() in (".npy", ".npz"):
        return _list_numpy_extensions(path, name, exit_stack)
    file_format = detect_foreign_format(path)
    if file_format == "ASDF":
        return _build_array_extensions(path, name, *open_roman_file(path, exit_stack))
    if file_format is not None:
        raise InputError(
            f"{path}: cannot be read as an image (it is in {file_format} format); expected FITS, ASDF, npy or npz"
        )
    return _list_fits_extensions(path, name, exit_stack)


def _read_hdu_label(header: Header) -> str:
    """Return EXTNAME. astrocut names every HDU CUTOUT, and records the original EXTNAME and filename."""
    header = header.drop_inherited_cards()
    label = header.get_text("EXTNAME")
    if label.upper() != "CUTOUT":
        return label
    if (original_label := header.get_text("O_EXT_NM")).upper() not in _GENERIC_LABELS:
        return original_label
    filename_role = _parse_filename_role(Path(header.get_text("ORIG_FLE")))
    return label if filename_role is None else _LABEL_BY_ROLE.get(filename_role, label)


def _parse_filename_role(path: Path) -> ExtensionRole | None:
    return parse_extension_label(re.sub(r"(\.(fits?|fts|npy|gz|fz))+$", "", path.name, flags=re.IGNORECASE))[0]


def _matches_selector(extension: ImageExtension, selector: str) -> bool:
    """`selector` is an HDU index, a label, or `label,EXTVER`."""
    label, _, version = (text.strip().upper() for text in selector.partition(","))
    if label.isdecimal():
        return int(label) == extension.hdu_index
    extension_label = extension.label.upper() or ("PRIMARY" if extension.hdu_index == 0 else "")
    labels = extension_label, extension.header.drop_inherited_cards().get_text("EXTNAME").upper()
    return label in labels and version in ("", str(extension.header.get("EXTVER") or 1))


def _build_extension(
    path: Path,
    hdu_index: int,
    label: str,
    header: Header,
    shape: tuple[int, ...],
    read_slice: Callable[[Index], np.ndarray],
) -> ImageExtension:
    """Infer the role from `label`, or else from the header, and drop the axes of length 1.

    HSC stores the role in EXTTYPE, and the Legacy Survey in IMAGETYP or IMTYPE.
    """
    role, prefix = (None, "") if label.upper() in _GENERIC_LABELS else parse_extension_label(label)
    hdu_header = header.drop_inherited_cards()
    type_labels = [hdu_header.get_text(keyword) for keyword in ("EXTTYPE", "IMAGETYP", "IMTYPE")]
    role = role or next(
        filter(None, (parse_extension_label(type_label)[0] for type_label in type_labels)), ExtensionRole.SCIENCE
    )
    index = tuple(0 if length == 1 else slice(None) for length in shape)
    return ImageExtension(path, hdu_index, label, role, prefix, header, shape, index, read_slice)


def _list_fits_extensions(path: Path, name: str, exit_stack: ExitStack) -> list[ImageExtension]:
    hdus = exit_stack.enter_context(open_validated_hdus(path))
    with translate_fits_errors(path):
        extensions = []
        for hdu_index, hdu in enumerate(hdus):
            if hdu.is_image and len(hdu.shape) >= 2:
                header = Header(name, (hdu.header, hdus[0].header) if hdu_index else (hdu.header,))
                label = _read_hdu_label(header)
                extensions += _split_bands(
                    _build_extension(path, hdu_index, label, header, hdu.shape, partial(_read_hdu_slice, hdu))
                )
    return extensions


def _read_hdu_slice(hdu: fits.ImageHDU, index: Index) -> np.ndarray:
    """Use the memory map, which is fastest, except for compressed or scaled data, which `hdu.data` decodes in full."""
    is_encoded = isinstance(hdu, fits.CompImageHDU) or any(key in hdu.header for key in ("BSCALE", "BZERO", "BLANK"))
    return (hdu.section if is_encoded else hdu.data)[index]


def _split_bands(extension: ImageExtension) -> list[ImageExtension]:
    """Split a Legacy Survey cut-out into one extension per band. BAND0, BAND1, ... name the bands of its cube."""
    if "BAND0" not in extension.header:
        return [extension]
    is_cube = len(extension.stored_shape) == 3
    band_extensions = []
    for band_index in range(extension.stored_shape[0] if is_cube else 1):
        header = Header(
            extension.name, ({"BAND": extension.header.get_text(f"BAND{band_index}")}, *extension.header.layers)
        )
        band_extensions.append(
            replace(
                extension,
                header=header,
                array_index=(band_index, *extension.array_index[1:]) if is_cube else extension.array_index,
            )
        )
    return band_extensions


def _list_numpy_extensions(path: Path, name: str, exit_stack: ExitStack) -> list[ImageExtension]:
    with translate_read_errors(path, "a NumPy array"):
        contents = np.load(path, mmap_mode="r")
        if not isinstance(contents, np.lib.npyio.NpzFile):
            return [_build_extension(path, 0, "", Header(name), contents.shape, contents.__getitem__)]
        archive = exit_stack.enter_context(contents)
        return _build_array_extensions(path, name, read_npz_keywords(archive), list_npz_members(path, archive))


def _build_array_extensions(
    path: Path, name: str, keywords: dict[str, object], members: Sequence[ArrayMember]
) -> list[ImageExtension]:
    header = Header(name, (keywords,) if keywords else ())
    extensions = []
    for member_index, member in enumerate(members):
        extension = _build_extension(path, member_index, member.key, header, member.shape, member.read_slice)
        extensions.append(extension if member.role is None else replace(extension, role=member.role, prefix=""))
    return extensions
