"""The record of one episode: all that the sampler saw and chose, and how it was scored."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from maxmoe.data.encoding.prompts import Prompt
from maxmoe.data.records.conversations import Message
from maxmoe.rl.reward_arguments import Sample


@dataclass(eq=False)
class Episode:
    """A prompt and the turns that follow it. With no tools and no environment, that is one completion."""

    prompt: Prompt  # As the model has read it, with the tools and with what the environment's reset has added.
    ids: list[int] = field(default_factory=list)  # All of the row, which ends with a token of the model's.
    is_sampled: list[bool] = field(default_factory=list)
    # For each sampled token, under the weights that drew it, at their temperature and before any top-k or nucleus.
    log_probs: list[float] = field(default_factory=list)
    # The experts of each id but the last, from when it was first read, as [ids, MoE layers, top-k].
    experts: np.ndarray | None = None
    turns: list[str] = field(default_factory=list)  # The text of each turn of the model.
    last_words: str = ""
    messages: list[Message] = field(default_factory=list)  # The model's turns, and the replies to them.
    is_cut: bool = False  # It has reached a limit, and did not end by itself.
    first_step: int = 0  # The weights that drew its first token had had this many updates.
    tool_calls: int = 0
    failed_calls: int = 0
    environment_reward: float = math.nan
    rewards: list[float] = field(default_factory=list)  # In the order of `reward_names`, with NaN for none.
    notes: dict[str, str] = field(default_factory=dict)  # What reward functions have said of it by `log_extra`.

    @property
    def reward(self) -> float:
        """The sum of the rewards that apply, or NaN if none does."""
        return math.nan if all(map(math.isnan, self.rewards)) else float(np.nansum(self.rewards))

    def as_sample(self, has_turns: bool, environment: Any = None) -> Sample:
        """Gives what the reward functions see of it."""
        ids = self.ids[len(self.prompt.ids) :]
        messages = self.messages if has_turns else None
        return Sample(self.prompt, "\n".join(self.turns), ids, not self.is_cut, self.last_words, messages, environment)

    def as_log(self, reward_names: tuple[str, ...]) -> dict[str, Any]:
        """Gives its line of episodes.jsonl."""
        prompt = self.prompt
        return {
            "prompt": prompt.text,
            "messages": [*(prompt.messages or []), *self.messages],
            "prompt_messages": len(prompt.messages or []),
            "columns": prompt.columns,
            "reward": self.reward,
            "rewards": dict(zip(reward_names, self.rewards, strict=True)),
            "notes": self.notes,
            "turns": len(self.turns),
            "is_cut": self.is_cut,
            "ids": self.ids,
            "loss_mask": list(map(int, self.is_sampled)),
            "log_probs": self.log_probs,
        }

    def packed(self) -> dict[str, Any]:
        """Gives it as JSON text and arrays, for another host."""
        arrays = {"prompt": self.prompt.as_document(), "experts": self.experts}
        others = {x.name: getattr(self, x.name) for x in dataclasses.fields(self) if x.name not in arrays}
        return arrays | {"others": json.dumps(others)}

    @classmethod
    def unpacked(cls, packed: dict[str, Any]) -> "Episode":
        return cls(Prompt.from_document(packed["prompt"]), experts=packed["experts"], **json.loads(packed["others"]))


def summary_of(episodes: list[Episode]) -> dict[str, float]:
    """Gives the mean length and number of turns of some episodes, and the share that were cut."""
    return {
        "completion_length": float(np.mean([len(x.log_probs) for x in episodes])),
        "turns": float(np.mean([len(x.turns) for x in episodes])),
        "cut_share": float(np.mean([x.is_cut for x in episodes])),
    }
