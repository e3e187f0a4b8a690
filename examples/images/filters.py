"""Ordinary image code, which knows nothing of Offramp: PNG in, PNG out."""

from io import BytesIO

from PIL import Image, ImageFilter


def _png(image: Image.Image) -> bytes:
    file = BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def denoise(png: bytes) -> bytes:
    return _png(Image.open(BytesIO(png)).filter(ImageFilter.MedianFilter(5)))


def edges(png: bytes) -> bytes:
    return _png(Image.open(BytesIO(png)).filter(ImageFilter.FIND_EDGES))


def photo(side: int) -> bytes:
    """A noisy picture, in place of a camera's."""
    scene = Image.effect_mandelbrot((side, side), (-2.0, -1.25, 0.5, 1.25), 30)
    return _png(Image.blend(scene, Image.effect_noise((side, side), 60), 0.3))
