"""Embed some sentences with MiniLM, and print each one's nearest neighbour."""

import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import regblock

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The train to Lyon leaves at half past nine.",
    "Whisk the eggs with sugar until they are pale.",
    "My laptop won't start after the update.",
    "What time is the next departure for Paris?",
    "Beat the butter, then fold in the flour.",
    "The computer has been stuck on a black screen since I upgraded it.",
]

tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
encodings = tokenizer.compile().encode_batch(SENTENCES, padding=Padding())
ids = np.array([each.ids for each in encodings], np.int64)
mask = np.array([each.attention_mask for each in encodings], np.int64)

print("Loading MiniLM. The first time, it is downloaded (90 MB) and compiled.")
start = time.perf_counter()
session = regblock.InferenceSession(f"hf:{REPOSITORY}/onnx/model.onnx")
loaded = time.perf_counter()
(states,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
finished = time.perf_counter()

embeddings = (states * mask[..., None]).sum(axis=1)
embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
similarity = embeddings @ embeddings.T
np.fill_diagonal(similarity, -1)
for sentence, row in zip(SENTENCES, similarity, strict=True):
    print(f"\n{sentence}\n  {row.max():.2f}  {SENTENCES[row.argmax()]}")
print(f"\nLoaded in {loaded - start:.2f} s. Embedded {len(SENTENCES)} sentences in {(finished - loaded) * 1e3:.1f} ms.")
