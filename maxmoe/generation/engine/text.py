"""The engine's own record of a request that is under way."""

import array
import hashlib

import numpy as np

from maxmoe.generation.engine.request import Request

# A text stops drafting once so many of its drafts have been tried, if fewer than half were right.
_DRAFTS_ON_TRIAL = 16


class Text:
    """A request's tokens so far, and how many of them the cache holds."""

    def __init__(self, request: Request, page_size: int) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.computed = 0  # The cache holds this many tokens. A text that is decoding has one more.
        self.draft: int | None = None  # The prediction layer's guess at the next token, which the next step checks.
        self.drafts_tried = 0
        self.drafts_accepted = 0
        self.experts: np.ndarray | None = None  # The routing of the computed tokens, with room for all later ones.
        self.has_started = False
        self._page_size = page_size
        self._page_keys: list[bytes] = []

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_worth_drafting(self) -> bool:
        """Only a text that is decoding drafts. A draft would need its own penalties, and a last token needs none."""
        request = self.request
        is_decoding = self.uncomputed == 1 and 0 < len(request.ids) < request.max_new_tokens - 1
        is_promising = self.drafts_tried < _DRAFTS_ON_TRIAL or 2 * self.drafts_accepted >= self.drafts_tried
        return is_decoding and is_promising and not request.finish_reason and not request.strategy.changes_logits

    @property
    def first_output(self) -> int:
        """The first position whose logits are still needed."""
        request = self.request
        lacks_scores = request.scores_prompt and len(request.prompt_scores) < len(request.prompt) - 1
        return len(request.prompt_scores) if lacks_scores else len(self.tokens) - 1

    @property
    def reusable_pages(self) -> int:
        return self.first_output // self._page_size

    def page_key(self, page: int) -> bytes:
        """Gives a hash of all tokens up to the end of a page, under which any text with those tokens finds it."""
        while len(self._page_keys) <= page:
            start = len(self._page_keys) * self._page_size
            tokens = array.array("i", self.tokens[start : start + self._page_size])
            self._page_keys.append(hashlib.sha256(b"".join([*self._page_keys[-1:], tokens])).digest())
        return self._page_keys[page]
