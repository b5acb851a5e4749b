"""Decode image files to a common size and channel count."""

import hashlib
import io
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from ..task import MEMORY_LIMIT, ImageSpec

MAX_PIXELS = 89_000_000

T = TypeVar("T")
ImageSource = str | Image.Image  # the path of a file, or a PIL image


def read_image(path: ImageSource, image_spec: ImageSpec) -> tuple[np.ndarray, int | None, bytes]:
    """Decode and resize a file or a PIL image. Training, evaluation and prediction all use this.

    Return uint8 pixels (size, size, channels), the maximum of a 16-bit file, and the file's bytes.
    """
    try:
        raw = Path(path).read_bytes() if isinstance(path, str) else b""
        with Image.open(io.BytesIO(raw)) if isinstance(path, str) else path.copy() as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(
                    f"{file.width}x{file.height} exceeds the limit of {MAX_PIXELS:,} pixels"
                )
            reduce_jpeg_resolution(file, image_spec)
            image, peak = convert_to_8_bit(file, image_spec.white or 65535)
            image = remove_transparency(image).convert("RGB")
            image = image.convert("L" if image_spec.channels == 1 else "RGB")
            image = resize_image(image, image_spec)
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"cannot read {path}: it is corrupt or not an image") from error
    except Exception as error:  # a decoder can raise any exception on malformed input
        raise ValueError(f"cannot read {path}: {error}") from error
    return np.atleast_3d(np.asarray(image)), peak, raw


def reduce_jpeg_resolution(file: Image.Image, image_spec: ImageSpec) -> None:
    """Let the JPEG decoder skip detail that the resize discards, which is several times as fast.

    For timm's crops it applies only to a large image whose sides divide by every JPEG scale, since
    a rounded side would shift the crop.
    """
    if not image_spec.crop_mode:
        file.draft(None, (2 * image_spec.size, 2 * image_spec.size))
    elif file.width % 8 == file.height % 8 == 0:
        min_side = 3 * max(image_spec.size, 224)
        file.draft(None, (min_side, min_side))


def compute_crop(size: Any, image_spec: ImageSpec) -> tuple[Any, Any]:
    """Return the size that timm resizes an image to, and the offset of the square that it keeps.

    A negative offset is padding. `size` and both results are (width, height) in float64: arrays
    for Pillow, or tensors for an exported program.
    """
    fraction = image_spec.crop or 1
    if not image_spec.crop_mode:
        fraction = min(fraction, 1)
    side = int(image_spec.size / fraction)
    if not image_spec.crop or image_spec.crop_mode == "squash":
        resized = 0 * size + side  # broadcasts for both arrays and tensors
    elif image_spec.crop_mode == "border":
        resized = (size / (size.max() / side)).round().clip(min=1)
    else:
        resized = size * side // size.min()
    margin = (resized - image_spec.size) / 2
    return resized, margin.clip(min=0).round() - (-margin).clip(min=0) // 1


def resize_image(image: Image.Image, image_spec: ImageSpec) -> Image.Image:
    """Resize `image`, and crop or pad it to a square of `image_spec.size` pixels."""
    size = np.array(image.size, np.float64)
    resample = Image.Resampling[image_spec.resample]
    resized, offset = compute_crop(size, image_spec)
    if not image_spec.crop_mode or resized.prod() > MAX_PIXELS:  # resample only the cropped region
        box: Any = tuple((np.stack([offset, offset + image_spec.size]) * size / resized).flatten())
        return image.resize((image_spec.size, image_spec.size), resample, box)
    width, height, left, top = map(int, [*resized, *-offset])
    square = Image.new(image.mode, (image_spec.size, image_spec.size), image_spec.fill or 0)
    square.paste(image.resize((width, height), resample), (left, top))
    return square


def convert_to_8_bit(file: Image.Image, white: int) -> tuple[Image.Image, int | None]:
    """Apply the EXIF orientation, and scale 16-bit values so that `white` becomes 255.

    Pillow's `convert` would clip them instead. Return the image, and its maximum value before
    scaling if the file has 16 bits.
    """
    # Pillow decodes only the high byte of 16-bit colour.
    is_16_bit_colour = not file.mode.startswith("I") and any(
        layout in str(getattr(file, "tile", "")) for layout in (";16B", ";16L", ";16N")
    )
    ImageOps.exif_transpose(file, in_place=True)
    if is_16_bit_colour:
        if white < 4095:
            raise ValueError(
                f"16-bit colour needs a range of at least 12 bits, but the white level is {white}; "
                "save it with 8 bits"
            )
        values = np.array(file)
        colours = values[..., :3]
        peak = 256 * int(colours.max())
        if white < 65535:
            colours[:] = ((colours + 0.5) * 256 * 255 / white).clip(max=255)
        return Image.frombytes(file.mode, file.size, values.tobytes()), peak
    if not file.mode.startswith(("I", "F")):
        return file, None

    values = np.asarray(file)
    if file.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise ValueError(
            f"its pixel values (mode {file.mode}) have no known range; "
            "save it with 8 or 16 unsigned bits"
        )
    image = Image.fromarray((values / (white / 255)).clip(max=255).round().astype(np.uint8))
    if file.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0:  # TIFF's WhiteIsZero
        image = ImageOps.invert(image)
    if "transparency" in file.info:
        is_opaque = values != file.info["transparency"]
        image.putalpha(Image.fromarray(is_opaque))
        values = values * is_opaque
    return image, int(values.max())


def remove_transparency(image: Image.Image) -> Image.Image:
    """Composite `image` onto white, or onto black if all of its visible pixels are near white."""
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if image.getchannel("A").getbbox() and np.asarray(on_white).min() >= 240:
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
    return on_white


def decode_image(path: ImageSource, image_spec: ImageSpec) -> np.ndarray:
    """Return the pixels of a file or a PIL image, as uint8 (size, size, channels).

    Raise ValueError if the range of a 16-bit file does not match `image_spec.white`.
    """
    pixels, peak, _ = read_image(path, image_spec)
    white = image_spec.white
    if peak and (peak > white if white else peak < 2**14):
        scale = f"a white level of {white}" if white else "only 8-bit files"
        raise ValueError(
            f"cannot read {path}: its 16-bit values reach {peak}, and the model was trained with "
            f"{scale}; save it with 8 bits"
        )
    return pixels


@dataclass(frozen=True)
class ImageFiles:
    """Lazily decoded images. Indexing returns a uint8 tensor (N, channels, size, size)."""

    paths: Sequence[ImageSource]
    image_spec: ImageSpec

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Tensor) -> Tensor:
        paths = [self.paths[i] for i in index.tolist()]
        images = map_in_threads(lambda path: decode_image(path, self.image_spec), paths)
        return torch.from_numpy(np.stack(list(images))).permute(0, 3, 1, 2).contiguous()


class ScanResult(NamedTuple):
    image_spec: ImageSpec  # with `white` set for the data set
    digest: str  # of the bytes of all files
    pixel_digests: list[bytes]  # one per image, independent of its file name, format and metadata
    images: Tensor | ImageFiles  # (N, channels, size, size) uint8; lazy beyond `MEMORY_LIMIT`


def scan_images(paths: Sequence[str], image_spec: ImageSpec) -> ScanResult:
    """Decode every file, so that an invalid one fails a run before training starts.

    If `image_spec.white` is None, all 16-bit files share one scale: the smallest depth of 8, 10,
    12, 14 and 16 bits that holds all of their values.
    """
    keeps_pixels = len(paths) * 3 * image_spec.size**2 <= MEMORY_LIMIT
    shape = image_spec.channels, image_spec.size, image_spec.size
    array = np.empty((len(paths) if keeps_pixels else 0, *shape), np.uint8)

    def scan_file(index: int) -> tuple[int | None, bytes, bytes]:
        pixels, peak, raw = read_image(paths[index], image_spec)
        if keeps_pixels:
            array[index] = pixels.transpose(2, 0, 1)
        return peak, hashlib.sha256(raw).digest(), hashlib.sha256(pixels.tobytes()).digest()

    results = map_in_threads(scan_file, range(len(paths)))
    progress = tqdm(results, "reading", len(paths), delay=2, mininterval=2, leave=False)
    peaks, file_digests, pixel_digests = zip(*progress, strict=True)
    max_peak = max((peak for peak in peaks if peak is not None), default=None)
    if image_spec.white is None and max_peak is not None:
        bit_depth = next(bits for bits in range(8, 17, 2) if 2**bits > max_peak)
        image_spec = replace(image_spec, white=2**bit_depth - 1)
        if bit_depth != 16:  # the first pass assumed 16 bits
            return scan_images(paths, image_spec)
    digest = hashlib.sha256(b"".join(file_digests)).hexdigest()
    images = torch.from_numpy(array) if keeps_pixels else ImageFiles(paths, image_spec)
    return ScanResult(image_spec, digest, list(pixel_digests), images)


def map_in_threads(function: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
    """Yield `function` of each of `items`, computed in chunks. Pillow releases the GIL."""
    thread_count = torch.get_num_threads()
    chunk_size = min(math.ceil(len(items) / thread_count), 64) or 1
    chunks = (items[start : start + chunk_size] for start in range(0, len(items), chunk_size))
    with ThreadPoolExecutor(thread_count) as pool:
        for results in pool.map(lambda chunk: list(map(function, chunk)), chunks):
            yield from results
