"""Estimates what one layout costs, and says whether it fits."""

import enum
import functools
from collections.abc import Hashable

from flax import nnx
from jax.sharding import AbstractMesh

from maxmoe.config.pipeline_plan import PipelinePlan, plan_pipeline
from maxmoe.config.schema import Config
from maxmoe.config.sections.step import MeshConfig
from maxmoe.model.declaring import check_layout, declare_shapes
from maxmoe.model.layers.weights import named_weights
from maxmoe.parallel.layout import STAGE, Layout
from maxmoe.parallel.mesh import resolve_sizes
from maxmoe.parallel.target import Target
from maxmoe.planning.memory import estimate_memory
from maxmoe.planning.shapes import DeviceShapes, Turn, Weight, turns_of
from maxmoe.planning.size import measure
from maxmoe.planning.timing import StepTime, estimate_time

# The compiler may need this much more than the estimate. Near capacity it may also get by with that much less, since
# it then recomputes more and overlaps less. docs/performance.md has the measurements.
MOST_ABOVE_ESTIMATE, MOST_BELOW_ESTIMATE = 0.10, 0.15


class Verdict(enum.StrEnum):
    FITS = "fits"
    UNSURE = "only train_compile can tell"
    TOO_LARGE = "does not fit"

    @classmethod
    def of(cls, estimate: int, capacity: int) -> "Verdict":
        if estimate * (1 + MOST_ABOVE_ESTIMATE) <= capacity:
            return cls.FITS
        return cls.UNSURE if estimate <= capacity * (1 + MOST_BELOW_ESTIMATE) else cls.TOO_LARGE


class Estimate:
    """Each part is worked out when it is first asked for, since a search drops most layouts on their time alone."""

    def __init__(self, shapes: DeviceShapes) -> None:
        self.shapes, self.config, self.layout = shapes, shapes.config, shapes.layout

    @functools.cached_property
    def memory(self) -> dict[str, int]:
        return estimate_memory(self.shapes)

    @functools.cached_property
    def time(self) -> StepTime:
        return estimate_time(self.shapes)

    @property
    def hbm_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def verdict(self) -> Verdict:
        return Verdict.of(self.hbm_bytes, self.layout.target.chip.hbm_bytes)


class Planner:
    """One model, on so many slices of TPUs or nodes of GPUs."""

    def __init__(self, config: Config, target: Target, slice_devices: int, slices: int) -> None:
        self.config, self.target, self.slice_devices, self.slices = config, target, slice_devices, slices
        self._model = declare_shapes(config)
        self._params = named_weights(self._model, nnx.Param)
        self._mixers = self._model.mixers
        self.size = measure(self._model, config.batch.max_target_length)
        self._schedules: dict[Hashable, tuple[PipelinePlan | None, list[Turn]]] = {}
        self._placements: dict[Hashable, list[Weight]] = {}

    def estimate(self, mesh: MeshConfig) -> Estimate:
        """Raises InputError if the mesh cannot split this model or batch."""
        return self.estimate_variant(self.config.model_copy(update={"mesh": mesh}))

    def estimate_variant(self, config: Config) -> Estimate:
        """`config` may differ from the planner's own in the keys that a search turns, and in no others."""
        axes = config.mesh.mesh_axes
        dcn = dict(zip(axes, resolve_sizes(config.mesh, "dcn", self.slices), strict=True))
        ici = resolve_sizes(config.mesh, "ici", self.slice_devices)
        sizes = tuple(size * dcn[axis] for axis, size in zip(axes, ici, strict=True))
        pipeline, turns = self._schedule(config, sizes[axes.index(STAGE)] if STAGE in axes else 1)
        layout = Layout(AbstractMesh(sizes, axes), config.mesh, self.target, pipeline)
        return Estimate(DeviceShapes(config, layout, dcn, self._placed(config, layout), turns, self._mixers))

    # The next two take most of an estimate's time, and many layouts of a search share their results.

    def _schedule(self, config: Config, stages: int) -> tuple[PipelinePlan | None, list[Turn]]:
        if (key := (stages, config.pipeline)) not in self._schedules:
            pipeline = plan_pipeline(config, stages) if stages > 1 else None
            self._schedules[key] = pipeline, turns_of(config.spec, pipeline)
        return self._schedules[key]

    def _placed(self, config: Config, layout: Layout) -> list[Weight]:
        slots = tuple(map(len, layout.pipeline.slots.values())) if layout.pipeline else ()
        if (key := (layout.mesh.axis_sizes, slots, config.mesh.shard_exp_on_fsdp)) not in self._placements:
            check_layout(self._model, config, layout)
            self._placements[key] = [Weight.of(name, x, config, layout) for name, x in self._params.items()]
        return self._placements[key]
