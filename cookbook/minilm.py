"""A small embedding model that runs on the CPU, downloaded by name on first use (90 MB).

It needs `pip install onnxruntime tokenizers huggingface-hub`. Any other LangChain `Embeddings`
does as well, such as `init_embeddings("openai:text-embedding-3-small")`.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from langchain_core.embeddings import Embeddings
from tokenizers import Tokenizer


class MiniLM(Embeddings):
    model = "Xenova/all-MiniLM-L6-v2"  # The ONNX form of sentence-transformers/all-MiniLM-L6-v2.

    def __init__(self, *, download=True):
        tokenizer, weights = (
            hf_hub_download(self.model, name, local_files_only=not download)
            for name in ("tokenizer.json", "onnx/model.onnx")
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.network = onnxruntime.InferenceSession(weights, options)
        settings = json.loads(Path(tokenizer).read_bytes()) | {"padding": None}
        settings["truncation"]["max_length"] = 256
        loaded = Tokenizer.from_str(json.dumps(settings))
        # tokenizers 1 compiles first, and transformers still installs an earlier version.
        self.tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded

    def embed_documents(self, texts):
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text):
        ids = np.array([self.tokenizer.encode(text).ids], int)
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return self.network.run(None, inputs)[0][0].mean(axis=0).tolist()


if __name__ == "__main__":
    MiniLM()
