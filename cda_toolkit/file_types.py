"""The suffixes of image files, which a table may list in place of features."""

import os

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".pgm", ".ppm"),
}


def is_image(name: str) -> bool:
    """Return whether the file name or path `name` has a supported image extension."""
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES
