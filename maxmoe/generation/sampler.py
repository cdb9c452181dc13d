"""The public sampler."""

import functools
import logging
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from maxmoe.checkpoint.provenance import as_trained
from maxmoe.config.checks.conflicts import refuse_conflicts
from maxmoe.config.schema import Config
from maxmoe.config.sections.host import MOST_NEW_TOKENS
from maxmoe.data.tokenization.backends import Tokenizer
from maxmoe.data.tokenization.tokenizers import load_tokenizer
from maxmoe.generation.engine.engine import Engine
from maxmoe.generation.engine.request import Request, Strategy, seed_of
from maxmoe.generation.engine.sizes import choose_sizes
from maxmoe.generation.inference_model import InferenceModel
from maxmoe.generation.limits import check_prompt_length, context_length, most_new_tokens
from maxmoe.generation.stop_tokens import stop_ids
from maxmoe.generation.text_stream import stop_conditions
from maxmoe.io.errors import InputError
from maxmoe.io.progress import with_progress
from maxmoe.model.decoder import Decoder

logger = logging.getLogger(__name__)


class Sampler:
    """A text generator for the weights that the config names, or those of `model`, on `devices` (by default, all)."""

    uses_prediction_layer = True  # A subclass that has no use for drafts saves the memory of that layer.

    def __init__(
        self,
        config: Config,
        *,
        model: Decoder | None = None,
        devices: Sequence[jax.Device] | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        refuse_conflicts(config)
        self.config = config = as_trained(config)
        self._tokenizer = tokenizer or (load_tokenizer(config) if config.sampling.stop_strings else None)
        self.stop_ids = stop_ids(config, self._tokenizer)
        drafts = self.uses_prediction_layer and config.sampling.use_mtp_drafts
        self.model = InferenceModel(config, model, devices, drafts)
        self._engine: Engine | None = None
        self._calls = 0

    @property
    def device_count(self) -> int:
        return self.model.layout.mesh.size

    def engine(self, longest: int = 0) -> Engine:
        """Gives the sampler's engine. A larger one replaces it if its cache cannot hold `longest` tokens."""
        if self._engine and longest > self._engine.sizes.cache_tokens:
            logger.info("The cache grows for a text of %d tokens, and the step is compiled again.", longest)
            self._engine.free_memory()
            self._engine = None
        if self._engine is None:
            self._engine = Engine(self.model, choose_sizes(self.model, longest=longest))
        return self._engine

    def warm_up(self) -> None:
        """Compiles the step for every size, which otherwise happens as each is first needed."""
        self.engine().warm_up()

    def sync_weights(self, model: Decoder, *, only_trained: bool = False) -> None:
        """Copies a trainer's weights, from any mesh. If their names or shapes do not fit, nothing changes.

        `only_trained` passes over frozen weights. It is for the model that was last synced, after more steps.
        """
        self.model.sync(model, only_trained)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        logprobs: bool = False,
        on_token: Callable[[int, int], None] | None = None,
        until: Callable[[int, list[int]], bool] | None = None,
    ) -> Any:
        """Gives each prompt's new ids, with a final EOS if one came. With `logprobs`, also their log-probabilities.

        What is left out comes from the config. Without a `seed`, each call draws anew. `on_token` gets the number of
        a prompt and its newest id. `until` gets that number and the new ids so far, and says whether the text ends.
        """
        strategy = self.strategy(temperature, top_k, top_p, repetition_penalty)
        requests = self.requests(prompts, [max_new_tokens] * len(prompts), strategy, seed)
        numbers = {request: number for number, request in enumerate(requests)}
        shown = Counter[Request]()
        for request, number in numbers.items() if until else ():
            request.stop_conditions.append(functools.partial(_with_copy, until, number))
        for request in self._run(requests):
            for token in request.ids[shown[request] :] if on_token else ():
                on_token(numbers[request], token)  # type: ignore[misc]
            shown[request] = len(request.ids)
        ids = [request.ids for request in requests]
        return (ids, [request.log_probs for request in requests]) if logprobs else ids

    def complete(self, requests: Sequence[Request]) -> None:
        """Generates these requests, and shows how many have ended."""
        ended = (request for request in self._run(requests) if request.finish_reason)
        for _ in with_progress(ended, "Generating", len(requests), size_of=lambda _: 1):
            pass

    def _run(self, requests: Sequence[Request]) -> Iterable[Request]:
        due = [request for request in requests if request.max_new_tokens]
        if not due:
            return
        yield from self.engine(max(len(x.prompt) + x.max_new_tokens for x in due)).run(due)
        context = context_length(self.config)
        if any(len(request.prompt) + len(request.ids) - 1 > context for request in due):
            logger.warning("A text has grown past the model's %d positions, as max_new_tokens allows.", context)

    def strategy(
        self,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float = 1.0,
    ) -> Strategy:
        """Gives the config's strategy, with those of these settings that are given."""
        strategy = Strategy.of(self.config.sampling)
        if (top_k or top_p) and not strategy.temperature:  # Asking for a cut is asking to sample.
            strategy = strategy._replace(temperature=1.0)
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "repetition_penalty": repetition_penalty}
        chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        strategy = strategy._replace(**chosen)
        strategy.check()
        return strategy

    def requests(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: Sequence[int | None],
        strategy: Strategy,
        seed: int | None = None,
    ) -> list[Request]:
        """Checks the prompts, and gives a request for each.

        A text's draws follow from the seed, its prompt, and how many equal prompts stand before it.
        """
        self._calls += 1
        words = [self.config.sampling.decode_seed, self._calls] if seed is None else [operator.index(seed) % 2**64]
        copies = Counter[int]()
        requests = []
        for prompt, count in zip(prompts, max_new_tokens, strict=True):
            ids = self.checked(prompt)
            count = most_new_tokens(self.config, len(ids)) if count is None else _checked_count(count)
            text_seed = seed_of(words, ids)
            conditions = stop_conditions(self._tokenizer, self.config.sampling.stop_strings)
            requests.append(Request(ids, count, strategy, text_seed, copies[text_seed], self.stop_ids, conditions))
            copies[text_seed] += 1
        return requests

    def checked(self, prompt: Sequence[int] | np.ndarray) -> list[int]:
        """Gives a prompt as a list, or refuses it."""
        check_prompt_length(self.config, operator.length_hint(prompt))
        ids = np.asarray(prompt)
        vocab_size = self.config.model.vocab_size
        if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocab_size:
            raise InputError(
                f"Each prompt must be a list of one or more ids from 0 to {vocab_size - 1}, not {str(prompt)[:80]}."
            )
        return ids.tolist()


def _checked_count(count: int) -> int:
    if count < 0:
        raise InputError(f"max_new_tokens={count} must not be negative.")
    if count > MOST_NEW_TOKENS:
        raise InputError(f"max_new_tokens={count} is past its limit, {MOST_NEW_TOKENS:,}.")
    return operator.index(count)


def _with_copy(until: Any, number: int, ids: list[int]) -> bool:
    return until(number, ids.copy())
