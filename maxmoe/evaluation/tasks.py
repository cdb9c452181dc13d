"""Benchmark tasks, through lm-eval. Texts are tokenized and cut as its `hf` model does it, so the scores are alike."""

import json
import logging
import os
import random
import sys
from collections import defaultdict
from typing import Any

import lm_eval
import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, handle_non_serializable, make_disjoint_window

from maxmoe.config.groups.generation import GenerationSettings
from maxmoe.config.sections.host import EvaluationConfig
from maxmoe.data.chat.template import ChatTemplate
from maxmoe.data.records.conversations import Conversation
from maxmoe.data.tokenization.tokenizers import Tokenizer, has_tokenizer, load_tokenizer
from maxmoe.evaluation.generation import AnswerReader, TaskGeneration
from maxmoe.evaluation.packing import Continuation
from maxmoe.evaluation.report import TaskResults
from maxmoe.evaluation.scoring import Scorer
from maxmoe.generation.limits import usable_context
from maxmoe.io import faults
from maxmoe.io.errors import InputError, RunError, did_you_mean, first_line

logger = logging.getLogger(__name__)


class Tasks:
    """The tasks that `eval_tasks` names. They are loaded and checked before any weight is read."""

    def __init__(self, config: GenerationSettings, evaluation: EvaluationConfig) -> None:
        if not has_tokenizer(config):
            raise InputError("eval_tasks needs the model's tokenizer. Set tokenizer_path.")
        self._config = config
        self._evaluation = evaluation
        self._tokenizer = load_tokenizer(config)
        is_published = bool(config.hub.hf_model_path)
        self._generation_config = config.model_folder.read_json("generation_config.json") if is_published else {}
        names = evaluation.eval_tasks
        folder = os.path.expanduser(evaluation.eval_task_path)
        if folder and not os.path.isdir(folder):
            raise InputError(f"eval_task_path={folder} is not a local folder.")
        # Indexing the thousands of tasks that come with lm-eval takes seconds, which one's own tasks need not wait for.
        manager = TaskManager(include_path=folder or None, include_defaults=False)
        if not set(names) <= set(manager.all_subtasks):
            manager = TaskManager(include_path=folder or None)
        if unknown := [name for name in names if not manager.match_tasks([name])]:
            raise InputError(
                f"eval_tasks: there is no task {unknown[0]}.{did_you_mean(unknown[0], manager.all_tasks)} "
                "eval_task_path names a folder of your own."
            )
        # Some tasks shuffle their choices as they load. lm-eval's own seeds give its order, and the same on every host.
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        found = dict.fromkeys(task for name in names for task in manager.match_tasks([name]))
        self._manager = manager
        self._tasks = [task for name in found for task in self._load(manager, name)]

    def _load(self, manager: Any, name: str) -> list[Any]:
        try:
            loaded = faults.attempt(f"load the task {name}", lambda: manager.load([name]))
        except (InputError, RunError):
            raise
        except Exception as error:  # A task's file runs templates and code of its own.
            raise InputError(f"Cannot load the task {name}: {type(error).__name__}: {first_line(error)}") from None
        if unsafe := [own for own, task in loaded["tasks"].items() if getattr(task, "UNSAFE_CODE", False)]:
            raise InputError(
                f"The task {unsafe[0]} runs the code that a model writes. Use lm-eval itself on an export."
            )
        for task_name, task in loaded["tasks"].items():
            if task.OUTPUT_TYPE == "generate_until":
                self._check_generation(task_name, task.config.generation_kwargs or {})
        return [loaded["groups"][name]] if name in loaded["groups"] else list(loaded["tasks"].values())

    def _check_generation(self, name: str, asked: dict[str, Any]) -> None:
        count = TaskGeneration(asked, self._generation_config).max_new_tokens
        if count >= (context := usable_context(self._config)):
            raise InputError(
                f"The task {name} generates up to {count} tokens, which leaves its prompts no room in a context of "
                f"{context}. Raise max_target_length."
            )

    def evaluate(self, scorer: Scorer) -> TaskResults:
        evaluation = self._evaluation
        sampling = self._config.sampling
        model = HarnessModel(self._config, scorer, self._tokenizer, self._generation_config, evaluation.think_end_token)
        logger.info("Tasks:   %s, in a context of %d tokens", ", ".join(evaluation.eval_tasks), model.context)
        os.environ.setdefault("DISABLE_MULTIPROC", "1")  # Its standard errors would fork this process, threads and all.
        results = lm_eval.simple_evaluate(
            model,
            tasks=self._tasks,
            task_manager=self._manager,
            num_fewshot=None if evaluation.eval_num_fewshot == -1 else evaluation.eval_num_fewshot,
            limit=None if evaluation.eval_task_limit == -1 else evaluation.eval_task_limit,
            apply_chat_template=sampling.use_chat_template,
            system_instruction=sampling.system_prompt or None,
            log_samples=False,
        )
        return json.loads(json.dumps(results["results"], default=handle_non_serializable))


class HarnessModel(TemplateLM):
    """The model as lm-eval calls it. `generation_config` is the content of its generation_config.json."""

    def __init__(
        self,
        config: GenerationSettings,
        scorer: Scorer,
        tokenizer: Tokenizer,
        generation_config: dict[str, Any],
        think_end_token: str,
    ) -> None:
        super().__init__()
        self._config = config
        self._scorer = scorer
        self._think_end_token = think_end_token
        self._tokenizer = tokenizer
        self._generation_config = generation_config
        variables = config.tokenizer.chat_template_kwargs
        self._template = ChatTemplate(tokenizer, variables) if config.sampling.use_chat_template else None
        self.context = usable_context(config)

    # ---- Text

    @property
    def eot_token_id(self) -> int:
        if not (ids := self._tokenizer.marker(self._tokenizer.eos, True)):
            raise InputError("This task scores text that has no context, which needs a tokenizer with a BOS or an EOS.")
        return ids[0]

    @property
    def prefix_token_id(self) -> int:
        return (self._tokenizer.marker(self._tokenizer.bos, True) or [self.eot_token_id])[0]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokenizer = self._tokenizer
        ids = self._tokenizer.encode_with_specials(string)
        bos = tokenizer.marker(tokenizer.bos, self._config.tokenizer.add_bos and tokenizer.starts_with_bos)
        return ids if add_special_tokens is False or ids[:1] == bos else bos + ids

    @property
    def tokenizer_name(self) -> str:
        return f"{self._tokenizer.checksum:08x}"

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the task has begun the answer itself, and the text ends where that does."""
        assert self._template
        try:
            text = self._template.text(Conversation(chat_history), asks=add_generation_prompt)
        except ValueError as error:
            raise InputError(f"Cannot put a task's text through the chat template: {str(error).rstrip('.')}.") from None
        if add_generation_prompt:
            return text
        begun = chat_history[-1]["content"]
        begun = begun if begun in text else begun.strip()
        return text[: text.rindex(begun) + len(begun)]

    # ---- lm-eval's three kinds of request

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=disable_tqdm or not sys.stderr.isatty())

    def _loglikelihood_tokens(self, requests: list[tuple[Any, list[int], list[int]]], **_: Any) -> list[Any]:
        self._warn_of_cuts(sum(len(context) + len(own) > self.context + 1 for _, context, own in requests))
        if (longest := max((len(own) for _, _, own in requests), default=0)) > self.context:
            raise InputError(f"A task scores an answer of {longest} tokens. Raise max_target_length to hold it.")
        # A context of white space alone has no tokens, since lm-eval moves that to the continuation.
        texts = [((context or [self.prefix_token_id]) + own, len(own)) for _, context, own in requests]
        return self._scorer.score_continuations([Continuation(ids[-self.context - 1 :], count) for ids, count in texts])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = []
        owners = []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.context, context_len=1):
                context, own = make_disjoint_window(window)
                windows.append((None, context, own))
                owners.append(number)
        scores = [score for score, _ in self._loglikelihood_tokens(windows)]
        return np.bincount(np.array(owners, int), scores, minlength=len(requests)).tolist()

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        by_settings = defaultdict(list)
        texts = dict[int, str]()
        for number, request in enumerate(requests):
            by_settings[json.dumps(request.args[1], sort_keys=True)].append(number)
        for settings, numbers in by_settings.items():
            prompts = [self.tok_encode(requests[number].args[0]) or [self.prefix_token_id] for number in numbers]
            texts |= dict(zip(numbers, self._generate(prompts, json.loads(settings)), strict=True))
        return [texts[number] for number in range(len(requests))]

    def _generate(self, prompts: list[list[int]], asked: dict[str, Any]) -> list[str]:
        settings = TaskGeneration(asked, self._generation_config)
        reader = AnswerReader(self._tokenizer, settings.stop_strings, self._think_end_token)
        room = self.context - settings.max_new_tokens
        self._warn_of_cuts(sum(len(prompt) > room for prompt in prompts))
        cut = [prompt[-room:] for prompt in prompts]
        counts = [settings.max_new_tokens] * len(cut)
        requests = self._scorer.requests(cut, counts, self._scorer.strategy(**settings.options))
        for request in requests:
            request.stop_conditions.append(reader.has_stopped)
        self._scorer.complete(requests)
        return [reader.answer(request.ids) for request in requests]

    def _warn_of_cuts(self, count: int) -> None:
        if count:
            logger.warning(
                "%d of the tasks' texts lose their start, to fit a context of %d tokens. Raise max_target_length.",
                *(count, self.context),
            )
