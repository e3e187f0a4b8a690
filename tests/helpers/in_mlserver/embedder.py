"""An MLServer runtime for a sentence-embedding model in ONNX."""

from pathlib import Path

import numpy as np
import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec, StringCodec
from mlserver.types import InferenceResponse
from tokenizers import Tokenizer


class Embedder(MLModel):
    async def load(self):
        folder = Path(self.settings.parameters.uri)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        self._session = onnxruntime.InferenceSession(folder / "model.onnx")
        return True

    def _embed(self, text):
        encoding = self._tokenizer.encode(text)
        ids = np.array([encoding.ids[: sum(encoding.attention_mask)]], np.int64)
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = self._session.run(None, feed)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean)

    async def predict(self, payload):
        vectors = np.array([self._embed(t) for t in StringCodec.decode_input(payload.inputs[0])])
        output = NumpyCodec.encode_output("embedding", vectors)
        return InferenceResponse(model_name=self.name, outputs=[output])
