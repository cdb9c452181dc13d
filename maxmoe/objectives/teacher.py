"""Finds, checks and loads the teacher that `teacher_overrides` describes."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import jax

from maxmoe.checkpoint.fingerprints import Fingerprinted
from maxmoe.checkpoint.provenance import as_started
from maxmoe.checkpoint.storage.store import Checkpoint, chosen_step, is_checkpoint, step_folder
from maxmoe.checkpoint.weights import load_arrays, starting_weights
from maxmoe.config.defaults import TEACHER_WEIGHT_KEYS, base_config
from maxmoe.config.groups.model import Architecture
from maxmoe.config.schema import Config
from maxmoe.config.sources import NO_PRESET
from maxmoe.data.tokenization.comparing import first_difference
from maxmoe.data.tokenization.tokenizers import has_tokenizer, load_tokenizer
from maxmoe.io.errors import InputError
from maxmoe.model.declaring import declare_model
from maxmoe.model.layers.tuned import without_any_adapter
from maxmoe.model.sources.adapters import as_computed, shapes_of
from maxmoe.model.sources.seeded import Seeded
from maxmoe.objectives.frozen_model import FrozenModel
from maxmoe.parallel.process import hosts

logger = logging.getLogger(__name__)

TEACHER = "teacher"

_SHARED_SECTIONS = ("mesh", "kernels", "tiles", "splash", "memory", "batch")
# The teacher has the run's values of these, unless it is given its own.
_INHERITED_KEYS = ("use_ring_of_experts", "num_moe_token_chunks", "num_pipeline_microbatches", "pipeline_fsdp_ag_once")
# These make a model in training compute otherwise than its weights say, so a teacher does not inherit them.
_INEXACT_KEYS = (
    *("qat_format", "quantization", "lora_weight_qtype", "moe_quant"),
    *("capacity_factor", "ragged_buffer_factor", "use_random_routing"),
)


@contextlib.contextmanager
def _naming_the_teacher() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        message = str(error).replace(" (keyword argument)", "").replace("lora_weight_qtype", "moe_quant")
        raise InputError(f"teacher_overrides: {message}") from None


class Teacher:
    """A run's teacher. `as_computed` has the settings of its model, and `record` what a checkpoint keeps of it."""

    def __init__(self, student: Config) -> None:
        self._student = student
        self._given: dict[str, Any] = student.distillation.teacher_overrides
        self.record: dict[str, Any] = {}
        with _naming_the_teacher():
            is_another = any(map(self._given.get, (*TEACHER_WEIGHT_KEYS, "model_name")))
            self._config = self._another_model() if is_another else self._starting_model()
        self.as_computed = self._frozen_on_the_students_mesh()

    def _starting_model(self) -> Config:
        lora = self._student.lora
        exact = {key: getattr(base_config(), key) for key in _INEXACT_KEYS}
        plain = self._student.with_values(**exact, enable_lora=lora.enable_lora and bool(lora.lora_restore_path))
        return plain.replace(**self._given)

    def _another_model(self) -> Config:
        """A checkpoint brings its architecture, as a Hugging Face folder does."""
        student = self._student
        keys = dict(self._given)
        of_run = {key: keys.pop(key) for key in ("run_name", "base_output_directory", "checkpoint_step") if key in keys}
        path = keys.pop("load_full_state_path", "") or keys.get("load_parameters_path", "")
        if of_run.get("run_name") and not path:
            run = student.with_values(**{"checkpoint_step": -1} | of_run)
            if not (path := chosen_step(run)):
                raise InputError(f"The run {run.directory} has no checkpoint.")
        keys["load_parameters_path"] = os.fspath(path)
        if is_checkpoint(path) and not keys.get("model_name"):
            saved = Checkpoint(step_folder(path)).config
            keys = {key: saved[key] for key in Architecture.section_of_key()} | {"model_name": NO_PRESET} | keys
        return as_started(student.of_another_model(**keys, hf_access_token=student.hub.hf_access_token))

    def _frozen_on_the_students_mesh(self) -> Config:
        """Gives settings under which every weight is frozen, and stored as narrowly as it is used. LoRA's do that."""
        student = self._student
        teacher = self._config
        shared = {name: getattr(student, name) for name in _SHARED_SECTIONS} | {"objective": base_config().objective}
        return teacher.model_copy(update=shared).with_values(
            **{key: getattr(student, key) for key in _INHERITED_KEYS if key not in self._given},
            dtype=student.numerics.dtype,
            enable_lora=True,
            lora_rank=1,
            lora_module_path="",
            trainable_parameters_mask=[],
            lora_weight_qtype=teacher.sampling.moe_quant or teacher.lora.lora_weight_qtype,
            qat_format="",  # Its weights are rounded as they are read.
            mtp_num_layers=0,
            use_qk_clip=False,
        )

    def check_tokenizer(self) -> None:
        """Refuses a teacher whose ids stand for other text than the student's."""
        configs = self._student, self._config
        sizes = [config.model.vocab_size for config in configs]
        if all(map(has_tokenizer, configs)):
            if difference := first_difference(*map(load_tokenizer, configs)):
                raise InputError(f"the teacher must have the student's tokenizer, and {difference}.")
        elif sizes[0] != sizes[1]:
            raise InputError(
                f"the student has {sizes[0]} ids and the teacher {sizes[1]}, and no tokenizer shows that they mean the "
                "same. Name each one's in tokenizer_path."
            )

    def open(self, shapes: dict[str, tuple[int, ...]], saved: dict[str, Any]) -> Fingerprinted:
        """Gives the weights. `saved` is the record that they must agree with, if any."""
        config = self._config
        if saved.get("overrides") == self._given:  # A run or a branch that they name may have moved on since.
            config = config.with_values(**saved["found"])
        source = starting_weights(config) or Seeded(config)
        if isinstance(source, Seeded) and "init_weights_seed" not in self._given:
            raise InputError("it names no weights. Give hf_model_path, load_parameters_path or run_name.")
        found = {key: getattr(config, key) for key in ("load_parameters_path", "hf_revision")}
        described = source.describe()
        self.record = {"overrides": dict(self._given), "found": found, "weights": described, "fingerprints": {}}
        logger.info("Teacher: from %s", described)
        refusal = f"the run began with the teacher from {saved.get('weights')}. Name that, or start a new run_name."
        expected = saved.get("fingerprints", {})
        if expected and expected.keys() != shapes.keys():
            raise InputError(refusal)
        noted = Fingerprinted(as_computed(source, config), shapes, dict(expected), refusal)
        self.record["fingerprints"] = noted.found
        return noted


class FrozenTeacher(FrozenModel):
    """The teacher on a mesh. A checkpoint records its weights' origin and fingerprints, and holds none of them."""

    def __init__(self, teacher: Teacher, mesh: Any) -> None:
        with _naming_the_teacher():
            super().__init__(without_any_adapter(declare_model(teacher.as_computed, mesh)))
        self._teacher = teacher

    def load(
        self, trained: dict[str, jax.Array], checkpoint: Checkpoint | None, is_resumed: bool
    ) -> dict[str, jax.Array]:
        saved = checkpoint.facts.get(TEACHER, {}) if checkpoint and is_resumed else {}
        with _naming_the_teacher():
            hosts.on_every_host(self._teacher.check_tokenizer)
            source = hosts.on_every_host(lambda: self._teacher.open(shapes_of(self.declared), saved))
            return load_arrays(self.declared, source)
