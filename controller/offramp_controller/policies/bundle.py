"""A bundle: one ONNX file, with what is known about it in its metadata."""

import hashlib
import json
import os
import stat
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from offramp.errors import OfframpError
from offramp.files import read_bytes
from offramp_controller import toml_files
from offramp_controller.core.features.versions import VERSIONS
from offramp_controller.settings import Model, Weights

FORMAT_VERSION = 1
METADATA_KEY = "offramp"
SHIPPED_FOLDER = Path(__file__).with_name("bundles")
SHIPPED = ("d3qn", "bilevel")
_MAX_BYTES = 256 * 2**20

Provider = Literal["cpu", "cuda"]
RoscoKind = Literal["dqn", "ddqn", "ca-rl", "ps-rl", "rosco"]
Kind = Literal["d3qn", "bilevel", RoscoKind, "bilevel-paper"]


class Metadata(Model):
    version: int = FORMAT_VERSION
    kind: Kind
    features: tuple[str, ...]
    feature_version: Annotated[int, Field(ge=1)] = 1
    weights: Weights
    scenario: str
    seed: int
    updates: int
    evaluated_on: str = ""
    evaluation: dict[str, float] = {}
    terminals: tuple[str, ...] = ()  # those with an agent of their own, in the model's order
    nodes: Annotated[int, Field(ge=1, le=2**16)] | None = None  # that it fits; None: any number


def revision_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def bundle_path(name_or_path: str) -> Path:
    return (
        SHIPPED_FOLDER / f"{name_or_path}.onnx" if name_or_path in SHIPPED else Path(name_or_path)
    )


def open_session(model: bytes, provider: Provider = "cpu") -> Any:
    """An ONNX Runtime session on one thread that sleeps when idle."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # A model given as bytes looks for external weights here, where there can be none.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.devnull
    )
    options.log_severity_level = 4
    if provider == "cpu":
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    cuda = "CUDAExecutionProvider"
    if cuda in onnxruntime.get_available_providers():
        onnxruntime.preload_dlls()
        session = onnxruntime.InferenceSession(model, options, [(cuda, {"use_tf32": "0"})])
        if cuda in session.get_providers():
            return session
    raise OfframpError(
        "CUDA is not usable here: it needs the full install with the `cuda` extra "
        "(`pip install '.[cuda]'`) and a GPU; or use --provider cpu"
    )


class Bundle:
    def __init__(self, model: bytes, source: str, provider: Provider = "cpu") -> None:
        self.revision = revision_of(model)
        try:
            self.session = open_session(model, provider)
        except OfframpError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise OfframpError(f"{source} is not a whole ONNX model: {error}") from None
        try:
            found = json.loads(self.session.get_modelmeta().custom_metadata_map[METADATA_KEY])
            newer = found["version"] > FORMAT_VERSION
        except (KeyError, TypeError, ValueError):
            raise OfframpError(f"{source} is not a bundle made by `offramp export`") from None
        if newer:
            raise OfframpError(
                f"{source} has format version {found['version']}, which needs a newer Offramp"
            )
        self.metadata = toml_files.validate(Metadata, found, f"the metadata of {source}")
        versions, version = VERSIONS[self.metadata.kind], self.metadata.feature_version
        if version > len(versions):
            raise OfframpError(
                f"{source} has feature version {version}, which needs a newer Offramp"
            )
        self.features = versions[version - 1]
        if self.metadata.features != self.features.names:
            raise OfframpError(f"{source} was trained on other features than this Offramp computes")

    @classmethod
    def read(cls, path: Path, provider: Provider = "cpu") -> "Bundle":
        try:
            found = path.stat()
        except (OSError, ValueError) as error:
            raise OfframpError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
        if not stat.S_ISREG(found.st_mode) or found.st_size > _MAX_BYTES:
            raise OfframpError(f"{path} is not a bundle: expected a file of at most 256 MiB")
        return cls(read_bytes(path), str(path), provider)
