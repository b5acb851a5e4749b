"""An image decodes to the same pixels in every file format."""

import struct
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from harness.images import decoding
from harness.task import ImageSpec

IMAGE_SPEC = ImageSpec(channels=3, size=16)
GRADIENT = np.add.outer(np.arange(16) * 10, np.arange(16) * 5).astype(np.uint8)  # asymmetric
GREY_IMAGE = Image.fromarray(GRADIENT)
GRADIENT_16_BIT = GRADIENT.astype(np.uint16) * 257


def save_and_decode(image, name, **options):
    image.save(name, **options)
    return decoding.decode_image(name, IMAGE_SPEC).astype(int)


@pytest.mark.parametrize(
    ("image", "name", "tolerance"),
    [
        *((GREY_IMAGE.convert(mode), "x.png", 0) for mode in ("L", "LA", "P", "RGB", "RGBA")),
        *((GREY_IMAGE, f"x.{extension}", 0) for extension in ("bmp", "gif", "pgm", "TIFF")),
        *(
            (Image.fromarray(GRADIENT_16_BIT), f"x.{extension}", 0)
            for extension in ("png", "tif", "pgm")
        ),
        (Image.fromarray(GRADIENT_16_BIT.astype(">u2")), "x.tif", 0),
        *((GREY_IMAGE.convert(mode), "x.JPG", 4) for mode in ("L", "RGB", "CMYK")),
        (GREY_IMAGE, "x.webp", 6),
        (GREY_IMAGE.resize((400, 160), Image.Resampling.BILINEAR), "x.jpeg", 6),
    ],
)
def test_decode_is_independent_of_mode_and_format(image, name, tolerance):
    pixels = save_and_decode(image, name)
    assert pixels.shape == (16, 16, 3)
    assert np.abs(pixels - GRADIENT[..., None]).max() <= tolerance


TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.tif"])
@pytest.mark.parametrize("orientation", TRANSPOSE_BY_ORIENTATION)
def test_decode_applies_exif_orientation(orientation, name):
    exif = Image.Exif()
    exif[0x0112] = orientation
    pixels = save_and_decode(
        GREY_IMAGE.transpose(TRANSPOSE_BY_ORIENTATION[orientation]), name, exif=exif
    )
    assert np.abs(pixels - GRADIENT[..., None]).max() <= 4


def test_decode_renders_transparent_pixels_white():
    rgba = GREY_IMAGE.convert("RGBA")
    rgba.putalpha(0)
    assert save_and_decode(rgba, "x.png").min() == 255
    pixels = save_and_decode(GREY_IMAGE.convert("P"), "x.png", transparency=0)
    assert pixels[0, :2, 0].tolist() == [255, 5]


@pytest.mark.parametrize("memory_limit", [2**20, 0])
@pytest.mark.parametrize("length_fraction", [0, 0.1, 0.7])
@pytest.mark.parametrize("name", ["x.png", "x.jpg", "x.gif", "x.webp", "x.bmp"])
def test_scan_rejects_truncated_image(name, length_fraction, memory_limit, monkeypatch):
    monkeypatch.setattr(decoding, "MEMORY_LIMIT", memory_limit)
    noise = np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)
    Image.fromarray(noise).save(name)
    raw = Path(name).read_bytes()
    Path(name).write_bytes(raw[: int(length_fraction * len(raw))])
    with pytest.raises(ValueError, match=f"cannot read {name}"):
        decoding.scan_images([name], IMAGE_SPEC)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_000, 20_000])
def test_decode_rejects_oversized_image_from_header(side):
    Path("huge.pgm").write_text(f"P5 {side} {side} 255 ")
    with pytest.raises(ValueError, match=r"huge\.pgm.*pixels"):
        decoding.decode_image("huge.pgm", IMAGE_SPEC)


def test_decode_rejects_float_pixels():
    with pytest.raises(ValueError, match=r"x\.tif.*8 or 16"):
        save_and_decode(GREY_IMAGE.convert("F"), "x.tif")


def load_training_pixels(*names):
    """Return the first channel of the scanned images, and assert that lazy decoding matches."""
    in_memory = decoding.scan_images(names, IMAGE_SPEC)
    with mock.patch.object(decoding, "MEMORY_LIMIT", 0):
        streamed = decoding.scan_images(names, IMAGE_SPEC)
    assert in_memory[:3] == streamed[:3] and isinstance(streamed.images, decoding.ImageFiles)
    assert torch.equal(streamed.images[torch.arange(len(names))], in_memory.images)
    return in_memory.images[:, 0].int().numpy()


@pytest.mark.parametrize("orientation", TRANSPOSE_BY_ORIENTATION)
@pytest.mark.parametrize("mode", ["L", "RGB", "I;16"])
def test_scan_applies_orientation_to_non_square_tiff(orientation, mode):
    wide = np.repeat(GRADIENT_16_BIT if mode == "I;16" else GRADIENT, 2, 1)
    stored = Image.fromarray(wide).convert(mode).transpose(TRANSPOSE_BY_ORIENTATION[orientation])
    stored.save("x.tif", tiffinfo={0x0112: orientation})
    assert np.abs(load_training_pixels("x.tif") - GRADIENT).max() <= 2


def test_scan_and_decode_convert_lab_tiff():
    GREY_IMAGE.convert("RGB").convert("LAB").save("x.tif")
    assert np.abs(load_training_pixels("x.tif") - GRADIENT).max() <= 2
    grey_pixels = decoding.decode_image("x.tif", ImageSpec(1, 16))[..., 0]
    assert np.abs(grey_pixels - GRADIENT.astype(int)).max() <= 2


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_scan_infers_shared_16_bit_scale(bits):
    for name, pixels in ("x.png", GRADIENT), ("dim.tif", GRADIENT // 8):
        Image.fromarray((pixels * ((2**bits - 1) / 255)).round().astype(np.uint16)).save(name)
    GREY_IMAGE.save("8-bit.png")
    assert (
        load_training_pixels("x.png", "dim.tif", "8-bit.png") == [GRADIENT, GRADIENT // 8, GRADIENT]
    ).all()


@pytest.mark.parametrize(("bits", "tolerance"), [(16, 0), (12, 9), (10, None)])
def test_scan_scales_16_bit_colour_of_at_least_12_bits(bits, tolerance):
    def encode_chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    rows = np.repeat(GRADIENT * ((2**bits - 1) / 255), 3, 1).round().astype(">u2")
    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0))
    body = encode_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    Path("x.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + body + encode_chunk(b"IEND", b""))
    if tolerance is None:
        with pytest.raises(
            ValueError, match=r"x\.png: 16-bit colour needs a range of at least 12 bits"
        ):
            load_training_pixels("x.png")
    else:
        assert np.abs(load_training_pixels("x.png") - GRADIENT).max() <= tolerance


@pytest.mark.parametrize(
    ("white", "values"), [(4095, GRADIENT_16_BIT), (None, GRADIENT_16_BIT // 16)]
)
def test_decode_rejects_mismatched_16_bit_range(white, values):
    Image.fromarray(values).save("x.png")
    with pytest.raises(ValueError, match=r"x\.png: its 16-bit values reach"):
        decoding.decode_image("x.png", ImageSpec(3, 16, white=white))


@pytest.mark.parametrize("orientation", [1, 3])
def test_scan_applies_white_is_zero_and_transparency_to_16_bits(orientation):
    rotated = np.rot90(GRADIENT_16_BIT, orientation - 1).copy()
    Image.fromarray(65535 - rotated).save("x.tif", tiffinfo={262: 0, 0x0112: orientation})
    Image.fromarray(GRADIENT_16_BIT).save("x.png", transparency=5 * 257)
    GREY_IMAGE.save("reference.png", transparency=5)
    inverted, transparent, reference = load_training_pixels("x.tif", "x.png", "reference.png")
    assert (inverted == GRADIENT).all()
    assert (transparent == reference).all() and reference[0, 1] == 255


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize("intensity", [0, 245, 255])
def test_decode_keeps_strokes_on_transparent_background_visible(mode, intensity):
    strokes = Image.new("L", (16, 16), intensity).convert(mode)
    strokes.putalpha(Image.fromarray(255 * np.eye(16, dtype=np.uint8)))
    background = 0 if intensity else 255
    assert save_and_decode(strokes, "x.png")[0, :2, 0].tolist() == [intensity, background]


def test_decode_reports_malformed_exif_tag_as_value_error():
    entries = struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack(">HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + entries + bytes(4)
    GREY_IMAGE.transpose(TRANSPOSE_BY_ORIENTATION[6]).save("x.jpg", exif=exif)
    with pytest.raises(ValueError, match=r"cannot read x\.jpg"):
        decoding.decode_image("x.jpg", IMAGE_SPEC)
