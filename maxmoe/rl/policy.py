"""The model of a run as it generates: the user's code, and an actor whose weights follow the trainer's."""

import functools
import itertools
import logging
import math
from collections.abc import Sequence

import jax

from maxmoe.config.groups.generation import EpisodeSettings
from maxmoe.data.encoding.prompts import Prompt
from maxmoe.data.prompt_dataset import PromptDataset
from maxmoe.data.tokenization.tokenizers import load_tokenizer
from maxmoe.io import stopping
from maxmoe.io.errors import InputError, RunError
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights
from maxmoe.parallel.process import hosts, runtime
from maxmoe.parallel.roles import Roles
from maxmoe.rl.actor import Actor, LocalActor, rollout_model
from maxmoe.rl.play import Rules
from maxmoe.rl.remote import RemoteActor, Service
from maxmoe.rl.reward_arguments import TrainerState
from maxmoe.rl.rounds import Order, Played
from maxmoe.rl.scoring import Scorer
from maxmoe.rl.user_code import UserFiles
from maxmoe.rl.world import Visit, World

logger = logging.getLogger(__name__)

_MOST_ROUNDS_WITHOUT_REWARD = 3


class Policy:
    """The one way in which a run plays episodes. Nothing is loaded or allocated until it is first needed.

    `roles` says where the sampler is. Without it, that shares the trainer's devices. `rows` is the size of the batches
    that are trained on, or 0 if the episodes are only scored.
    """

    def __init__(self, settings: EpisodeSettings, roles: Roles | None = None) -> None:
        self.settings = settings
        self.rows = 0
        self.epochs_a_step = 0.0
        self._roles = roles
        self._actor: Actor | None = None
        if roles and roles.are_on_different_hosts and roles.trains_here:
            self._actor = RemoteActor(roles, settings.lora)
        self._synced_step: int | None = None
        self._numbers = itertools.count()
        self._rounds_that_hung = 0
        self._has_warned_of_room = False

    @functools.cached_property
    def _code(self) -> tuple[Scorer, World]:
        def load() -> tuple[Scorer, World]:
            files = UserFiles()
            scorer = Scorer(self.settings.episodes, files)
            world = World(self.settings.episodes, files)
            needs_rewards = self.settings.learns_from_rewards or not self.settings.trains_on_rollouts
            if needs_rewards and not (scorer.names or world.has_step or world.has_reward):
                raise InputError(
                    f"Nothing scores an episode: {world.name} has no step or get_reward. Name reward_functions."
                )
            return scorer, world

        return hosts.on_every_host(load)

    @functools.cached_property
    def _rules(self) -> Rules:
        return Rules(self.settings, load_tokenizer(self.settings), self._code[1])

    def check_code(self) -> None:
        """Runs the user's files, so that a fault in them is found before anything is indexed or compiled."""
        _ = self._rules

    def find_columns(self, dataset: PromptDataset) -> list[str]:
        """Gives the columns that the reward functions are offered, and refuses one that needs any other."""
        functions = self._code[0].functions
        names = "; ".join(part.name for part in dataset.parts)
        return hosts.on_every_host(lambda: functions.find_columns(dataset.columns_by_round(), names))

    def opened(self, prompt: Prompt) -> Prompt:
        """Gives a prompt with the tools, and with what a new environment adds to it."""
        world = self._code[1]
        return self._rules.open(prompt, Visit(world).reset(prompt) if world.name else "")[1]

    def trainer_state(self, step: int, end_step: int) -> TrainerState:
        return TrainerState(step, end_step, step * self.epochs_a_step, self.settings.data.num_epoch)

    def _new_actor(self, devices: Sequence[jax.Device], is_empty: bool = True) -> LocalActor:
        own = self._roles.sampling if self._roles else []
        model = rollout_model(self.settings, own or devices, is_empty)
        return LocalActor(self.settings, self._rules, self._code[0], model, self.rows, shares_devices=not own)

    def serve(self) -> int:
        """Plays the trainer's rounds on a host that only samples, and returns the trainer's exit code."""
        assert self._roles
        batch = self.settings.batch
        self.rows = math.ceil(
            batch.per_device_batch_size * batch.gradient_accumulation_steps * len(self._roles.training)
        )
        with stopping.deferred():
            return Service(self._roles, lambda: self._new_actor([])).run()

    def load_weights(self) -> None:
        """Gives the sampler the weights that the config names, where there is no trainer."""
        self._actor = self._new_actor(runtime.devices(self.settings.run), is_empty=False)

    def follow(self, model: Decoder, step: int) -> None:
        """Goes on with the rounds under way until the trainer has finished `step` updates, and takes its weights."""
        self._actor = self._actor or self._new_actor(list(model.context.layout.mesh.devices.flat))
        if step != self._synced_step:
            self._actor.work_beside(next(iter(weights.values(model).values())))
            self._actor.sync(model, step)
            self._synced_step = step

    def start(self, order: Order) -> int:
        """Starts a round, and gives the number by which to finish it."""
        assert self._actor
        self._actor.start(number := next(self._numbers), order)
        return number

    def finish(self, number: int) -> Played:
        """Waits for a round, and reports what it has had to leave without a reward."""
        assert self._actor
        played = self._actor.finish(number)
        episodes = [episode for group in played.groups for episode in group]
        self._report_long_prompts([len(x.ids) for x in episodes if not x.turns], len(episodes))
        self._rounds_that_hung = self._rounds_that_hung + 1 if len(played.hung) == len(episodes) else 0
        if played.hung:
            seconds = self.settings.episodes.reward_worker_timeout_seconds
            what = (
                f"The reward function {played.hung[0]} has timed out, after reward_worker_timeout_seconds={seconds:g}"
            )
            if self._rounds_that_hung == _MOST_ROUNDS_WITHOUT_REWARD:
                raise RunError(f"{what}, for {self._rounds_that_hung} batches in a row.")
            logger.warning("%s. %d completions get no reward, and no advantage.", what, len(played.hung))
        return played

    def _report_long_prompts(self, lengths: list[int], episodes: int) -> None:
        if not lengths:
            return
        what = (
            f"With the tools and what the environment adds, a prompt has {max(lengths):,} tokens, which leaves no room "
            f"for a turn in max_target_length={self.settings.batch.max_target_length}."
        )
        if len(lengths) == episodes and not self._has_warned_of_room and self._synced_step in (0, None):
            raise InputError(what)
        if not self._has_warned_of_room:
            logger.warning("%s Such an episode counts as cut, and gets no reward.", what)
        self._has_warned_of_room = True

    def make_way(self) -> None:
        """Leaves shared devices to the trainer. A sampler that only evaluates also frees its weights."""
        if self._actor:
            self._actor.make_way(frees_weights=not self.rows)
            self._synced_step = self._synced_step if self.rows else None

    def close(self, exit_code: int = 0) -> None:
        """Frees the sampler, and ends any hosts of its own with this code."""
        if self._actor:
            self._actor.close(exit_code)
        self._actor = None
        self._synced_step = None
