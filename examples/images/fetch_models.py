"""Downloads ResNet-50 and ResNet-18 (150 MB) from Hugging Face, and writes them as ONNX models.

The weights are Ross Wightman's, from timm, trained on ImageNet-1k as in "ResNet strikes back"
(Wightman, Touvron and Jégou, 2021). The names of the classes are from Microsoft's ResNet-50.
All three repositories are under the Apache License 2.0.
"""

import hashlib
import json
import os
import sys
from pathlib import Path

import onnx
import safetensors.numpy
from classifier import MODELS, SIDE
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

# Repository, file, revision and SHA-256.
LABELS = (
    "microsoft/resnet-50",
    "config.json",
    "34c2154c194f829b11125337b98c8f5f9965ff19",
    "a1be0f56d516d0b55f9844ce0fbfe5fb359195cba6c6c102d41ae6c202c84d5e",
)
WEIGHTS = {
    "resnet50": (
        "timm/resnet50.a1_in1k",
        "model.safetensors",
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
    "resnet18": (
        "timm/resnet18.a1_in1k",
        "model.safetensors",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
}


def download(repository: str, file: str, revision: str, sha256: str) -> bytes:
    try:
        path = Path(hf_hub_download(repository, file, revision=revision))
    except OSError as error:
        sys.exit(f"cannot download {file} of {repository}: {error}")
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != sha256:
        sys.exit(f"{path.resolve()} has the wrong checksum; delete it and try again")
    return content


class ResNet:
    """The network's ONNX graph, by the names of its weights. An export would need PyTorch."""

    def __init__(self, weights: dict) -> None:
        self.weights, self.nodes = weights, []
        x = self.add("Relu", self.convolve("image", "conv1", "bn1", stride=2))
        x = self.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for block in sorted({name.split(".conv")[0] for name in weights if ".conv" in name}):
            halves = block.endswith(".0") and block != "layer1.0"
            x = self.residual_block(x, block, stride=2 if halves else 1)
        x = self.add("Flatten", self.add("GlobalAveragePool", x))
        self.scores = self.add("Gemm", x, "fc.weight", "fc.bias", transB=1)

    def add(self, operator: str, *inputs: str, **attributes: object) -> str:
        output = f"{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def convolve(self, x: str, conv: str, norm: str, stride: int) -> str:
        pads = [self.weights[f"{conv}.weight"].shape[-1] // 2] * 4
        x = self.add("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=pads)
        statistics = (f"{norm}.{n}" for n in ("weight", "bias", "running_mean", "running_var"))
        return self.add("BatchNormalization", x, *statistics)

    def residual_block(self, x: str, block: str, stride: int) -> str:
        """ResNet-50 has three convolutions, and ResNet-18 two. The last but one has the stride."""
        depth, y = 3 if f"{block}.conv3.weight" in self.weights else 2, x
        for n in range(1, depth + 1):
            y = self.convolve(
                y, f"{block}.conv{n}", f"{block}.bn{n}", stride if n == depth - 1 else 1
            )
            y = self.add("Relu", y) if n < depth else y
        if f"{block}.downsample.0.weight" in self.weights:
            x = self.convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        return self.add("Relu", self.add("Add", x, y))

    def model(self, labels: list[str]) -> onnx.ModelProto:
        used = sorted({name for node in self.nodes for name in node.input} & set(self.weights))
        graph = helper.make_graph(
            self.nodes,
            "resnet",
            [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, SIDE, SIDE])],
            [helper.make_tensor_value_info(self.scores, onnx.TensorProto.FLOAT, [1, len(labels)])],
            [numpy_helper.from_array(self.weights[name], name) for name in used],
        )
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
        helper.set_model_props(model, {"labels": json.dumps(labels)})
        return model


def fetch(name: str) -> Path:
    path = MODELS / f"{name}.onnx"
    if not path.exists():
        names = json.loads(download(*LABELS))["id2label"]
        labels = [names[str(index)].split(",")[0] for index in range(len(names))]
        model = ResNet(safetensors.numpy.load(download(*WEIGHTS[name]))).model(labels)
        MODELS.mkdir(parents=True, exist_ok=True)
        onnx.save(model, partial := path.with_suffix(f".{os.getpid()}.part"), format="protobuf")
        partial.replace(path)
    return path


if __name__ == "__main__":
    for name in WEIGHTS:
        print(fetch(name))
