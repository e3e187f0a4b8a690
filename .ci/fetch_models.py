"""Downloads the two small models that tests serve: fetch_models.py ONNX_FOLDER GGUF_FILE."""

import json
import shutil
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import deserialize

EMBEDDER = "Xenova/all-MiniLM-L6-v2"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def chat_file(name):
    return Path(hf_hub_download(CHAT, name)).read_bytes()


def add_shape(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer, config):
    tokenizer = json.loads(chat_file("tokenizer.json"))
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(json.loads(chat_file("tokenizer_config.json"))["chat_template"])


def add_weights(writer, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in sorted(deserialize(chat_file("model.safetensors"))):
        shape = tensor["shape"]
        weights = np.frombuffer(tensor["data"], ml_dtypes.bfloat16).astype(np.float32)
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring rows of a head; Hugging Face pairs its two halves.
            weights = weights.reshape(-1, 2, head_size // 2, shape[1]).swapaxes(1, 2)
        kind = gguf.GGMLQuantizationType["Q8_0" if len(shape) == 2 else "F32"]
        packed = gguf.quantize(weights.reshape(shape), kind)
        writer.add_tensor(names.get_name(name, [".weight"]), packed, raw_dtype=kind)


def write_gguf(path):
    """llama.cpp's own converter would need PyTorch and Transformers."""
    config, writer = json.loads(chat_file("config.json")), gguf.GGUFWriter(path, "llama")
    for add in (add_shape, add_tokenizer, add_weights):
        add(writer, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    folder, chat = map(Path, sys.argv[1:])
    folder.mkdir(parents=True, exist_ok=True)
    for file in ("onnx/model.onnx", "tokenizer.json"):
        shutil.copyfile(hf_hub_download(EMBEDDER, file), folder / Path(file).name)
    write_gguf(partial := chat.with_suffix(".part"))
    partial.replace(chat)
