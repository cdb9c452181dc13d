"""The README.md of an exported adapter, which the hub shows as its model card."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

import yaml

from maxmoe.io import paths

_VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # The values that --max-lora-rank takes.
_CARD = """---
{metadata}---

# A LoRA adapter for {base}

It has rank {r} and alpha {lora_alpha}, and was trained with maxmoe.
Put this folder's path or hub id in place of ADAPTER.

```python
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

model = AutoPeftModelForCausalLM.from_pretrained("ADAPTER")
tokenizer = AutoTokenizer.from_pretrained("ADAPTER")
```

{serving}
"""


def write_adapter_card(folder: Path, settings: dict[str, Any]) -> None:
    """Writes the card from `settings`, those of the folder's adapter_config.json."""
    base = settings["base_model_name_or_path"]
    metadata = {"library_name": "peft", "pipeline_tag": "text-generation", "tags": ["lora", "maxmoe"]}
    if not os.path.isabs(base):  # The hub refuses a card whose base model is not one of its own.
        metadata["base_model"] = base
    text = _CARD.format(metadata=yaml.safe_dump(metadata), base=base, serving=_serving(settings), **settings)
    paths.write_bytes(folder / "README.md", text.encode())


def _serving(settings: dict[str, Any]) -> str:
    """Gives the card's paragraph on serving the adapter with vLLM."""
    needed = max([settings["r"], *settings["rank_pattern"].values()])
    rank = next((x for x in _VLLM_RANKS if x >= needed), None)
    parameters = settings["target_parameters"] or []
    if rank is None or settings["modules_to_save"] or any(".experts." not in name for name in parameters):
        return "This adapter has a rank or parts that vLLM cannot take. Serve a merged export instead."
    words = ["vllm", "serve", settings["base_model_name_or_path"], "--tokenizer", "ADAPTER"]
    words += ["--revision", settings["revision"]] if settings["revision"] else []
    words += ["--enable-lora", "--max-lora-rank", str(rank)]
    words += ["--enable-mixed-moe-lora-format"] if parameters else []
    words += ["--lora-modules", json.dumps({"name": "tuned", "path": "ADAPTER", "is_3d_lora_weight": bool(parameters)})]
    return f"vLLM serves it as the model `tuned`:\n\n```sh\n{shlex.join(words)}\n```"
