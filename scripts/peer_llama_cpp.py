"""Runs a GGUF file in llama.cpp, for other scripts. It has a process to itself, since llama.cpp aborts on a bad file.

Usage: python scripts/peer_llama_cpp.py BUILD_FOLDER FILE.gguf < REQUEST.json
"""

import json
import os
import sys

import numpy as np

folder, file = sys.argv[1:]
os.environ["LLAMA_CPP_LIB_PATH"] = os.path.join(folder, "bin")
sys.path.insert(0, folder)

import llama_cpp as ll  # noqa: E402


def tokenize(vocabulary: object, text: str) -> list[int]:
    data = text.encode()
    ids = (ll.llama_token * (len(data) + 8))()
    return ids[: ll.llama_tokenize(vocabulary, data, len(data), ids, len(ids), False, True)]


def greedy(model: object, prompt: list[int], count: int) -> dict[str, list]:
    """Decodes with a cache in float32, and keeps the logits from which each token was chosen."""
    settings = ll.llama_context_default_params()
    settings.n_ctx = 512
    settings.type_k = settings.type_v = settings.flash_attn_type = 0
    settings.n_threads = settings.n_threads_batch = 1
    context = ll.llama_init_from_model(model, settings)
    size = ll.llama_vocab_n_tokens(ll.llama_model_get_vocab(model))
    new = prompt
    found: dict[str, list] = {"ids": [], "logits": []}
    for _ in range(count):
        ids = (ll.llama_token * len(new))(*new)
        assert ll.llama_decode(context, ll.llama_batch_get_one(ids, len(ids))) == 0
        found["logits"].append(ll.llama_get_logits_ith(context, -1)[:size])
        new = [int(np.argmax(found["logits"][-1]))]
        found["ids"] += new
    return found


def mean_loss(model: object, documents: list[dict[str, list[int]]]) -> float:
    """Gives the mean next-token loss where each document's mask is 1, under llama.cpp's default settings."""
    settings = ll.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = os.cpu_count()
    context = ll.llama_init_from_model(model, settings)
    size = ll.llama_vocab_n_tokens(ll.llama_model_get_vocab(model))
    batch = ll.llama_batch_init(settings.n_ctx, 0, 1)
    losses = []
    for document in documents:
        ll.llama_memory_clear(ll.llama_get_memory(context), True)
        batch.n_tokens = len(document["inputs"])
        for place, (token, is_scored) in enumerate(zip(document["inputs"], document["mask"], strict=True)):
            batch.token[place], batch.pos[place], batch.logits[place] = token, place, is_scored
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
        assert ll.llama_decode(context, batch) == 0
        for place in np.flatnonzero(document["mask"]).tolist():
            logits = np.ctypeslib.as_array(ll.llama_get_logits_ith(context, place), (size,)).astype(np.float64)
            logits -= logits.max()
            losses.append(np.log(np.exp(logits).sum()) - logits[document["targets"][place]])
    return float(np.mean(losses))


request = json.load(sys.stdin)
ll.llama_backend_init()
if not (model := ll.llama_model_load_from_file(file.encode(), ll.llama_model_default_params())):
    sys.exit(1)
vocabulary = ll.llama_model_get_vocab(model)
if "texts" in request:
    print(json.dumps({"ids": [tokenize(vocabulary, text) for text in request["texts"]]}))
elif "documents" in request:
    print(json.dumps({"loss": mean_loss(model, request["documents"])}))
else:
    print(json.dumps(greedy(model, request["prompt"], request["count"])))
