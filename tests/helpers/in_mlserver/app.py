"""An app on Triton's client, which knows nothing of Offramp: app.py HOST:PORT TEXT..."""

import json
import sys

import numpy as np
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput

address, *texts = sys.argv[1:]
with InferenceServerClient(address) as client:
    text = InferInput("text", [len(texts)], "BYTES")
    text.set_data_from_numpy(np.array(texts, object), binary_data=False)
    wanted = InferRequestedOutput("embedding", binary_data=False)
    seen = {
        "ready": [client.is_server_live(), client.is_server_ready()],
        "model_ready": [client.is_model_ready(name) for name in ("embed", "absent")],
        "metadata": client.get_model_metadata("embed"),
        "vectors": client.infer("embed", [text], outputs=[wanted]).as_numpy("embedding").tolist(),
    }
print(json.dumps(seen))
