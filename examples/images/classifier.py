"""Ordinary model code, which knows nothing of Offramp: a picture in, the names of classes out."""

import json
import os
from io import BytesIO
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

MODELS = Path(os.environ.get("IMAGE_MODELS") or Path.home() / ".cache" / "offramp-images")
SIDE = 224
_MEAN, _STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

_loaded = {}


def load(name: str = "resnet50") -> None:
    path = MODELS / f"{name}.onnx"
    if not path.exists():
        raise SystemExit(f"{path} is missing; run `python fetch_models.py`")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # a node runs one worker on each core
    model = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    labels = json.loads(model.get_modelmeta().custom_metadata_map["labels"])
    _loaded.update(model=model, labels=labels)


def classify(picture: bytes, top: int = 1) -> bytes:
    """The `top` likeliest of ImageNet's classes, by the model that this process has loaded."""
    image = ImageOps.exif_transpose(Image.open(BytesIO(picture))).convert("RGB")
    pixels = (np.asarray(ImageOps.fit(image, (SIDE, SIDE)), np.float32) / 255 - _MEAN) / _STD
    [[scores]] = _loaded["model"].run(None, {"image": pixels.transpose(2, 0, 1)[None]})
    return ", ".join(_loaded["labels"][index] for index in np.argsort(-scores)[:top]).encode()


def photo() -> bytes:
    """In place of a camera's: the US Navy's portrait of Grace Hopper, which Matplotlib ships."""
    from matplotlib import get_data_path

    return Path(get_data_path(), "sample_data", "grace_hopper.jpg").read_bytes()
