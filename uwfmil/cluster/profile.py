"""A cluster profile: everything about a Slurm site, and nothing that changes a result."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, StrictBool, model_validator

from uwfmil.cluster.graph import Needs, StepSpec
from uwfmil.core.config import Count, Settings, SmallCount, read_toml, validated
from uwfmil.core.errors import InputError, choices

PROFILE_FILE = Path("cluster.toml")
# uwfmil sets these sbatch options itself, and following its jobs depends on them.
RESERVED_OPTIONS = ("job-name", "array", "dependency", "output", "error", "signal", "wrap", "kill-on-invalid-dep")
# What a time limit must leave before its warning: a minute to work, and a minute by which Slurm may warn early.
MIN_WORKING_SECONDS = 120


def _require_one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("a value cannot hold a line break; put shell commands in setup")
    return text


OneLine = Annotated[str, AfterValidator(_require_one_line)]
OptionName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]*$")]


class QueueSettings(Settings):
    """The settings that say where jobs queue. A profile gives them for all stages, and a stage can override them."""

    partition: OneLine | None = None
    account: OneLine | None = None
    qos: OneLine | None = None
    constraint: OneLine | None = None
    gpu_type: OneLine | None = None
    throttle: Count | None = None
    sbatch: dict[OptionName, StrictBool | OneLine] = {}

    @model_validator(mode="after")
    def _no_reserved_options(self) -> Self:
        for name in self.sbatch:
            if name in RESERVED_OPTIONS:
                raise ValueError(f"uwfmil sets --{name} itself; remove it from sbatch")
        return self


class Resources(QueueSettings):
    """What the jobs of one stage ask for: a `[stages.NAME]` table."""

    minutes: Count = 60
    cpus: SmallCount = 2  # for each rank
    memory_gb: Annotated[float, Field(gt=0, le=100_000)] = 8  # for each rank
    pack: Count = 1  # tasks to an array element


class Profile(QueueSettings):
    """The contents of cluster.toml. docs/cluster.md describes each setting."""

    device: Literal["cuda", "cpu"] = "cuda"
    cpu_partition: OneLine | None = None
    gpu_request: Literal["gres", "gpus-per-node", "gpus"] = "gres"
    memory_request: Literal["mem", "mem-per-cpu", "none"] = "mem"
    setup: list[str] = []
    python: list[OneLine] = []
    max_submit: Count | None = None
    max_array_size: Count | None = None
    max_requeues: Annotated[int, Field(ge=0, le=1_000_000)] = 20
    warning_seconds: Count = 90
    stages: dict[str, Resources] = {}

    def resources(self, stage: str, needs: Needs) -> Resources:
        """The stage's own table, over the task's needs and the settings for all stages."""
        values = {name: getattr(self, name) for name in QueueSettings.model_fields}
        values |= {"minutes": needs.minutes, "cpus": needs.cpus, "memory_gb": needs.memory_gb}
        if self.cpu_partition and not needs.gpu:
            # A constraint that picks a GPU model would match no node there.
            values |= {"partition": self.cpu_partition, "constraint": None}
        if stage in self.stages:
            values |= self.stages[stage].model_dump(exclude_unset=True)
            values["sbatch"] = self.sbatch | self.stages[stage].sbatch
        return Resources(**values)

    def sbatch_options(self, stage: str, needs: Needs) -> dict[str, object]:
        """The options for which submitit has no parameter that we use."""
        resources = self.resources(stage, needs)
        options: dict[str, object] = {
            "partition": resources.partition,
            "account": resources.account,
            "qos": resources.qos,
            "constraint": resources.constraint,
        }
        if needs.gpu:
            options[self.gpu_request] = self._gpu_option(resources, needs)
        if self.memory_request != "none":
            options[self.memory_request] = self._memory_option(resources, needs)
        options |= {"requeue": True, "kill-on-invalid-dep": "yes"}
        options |= resources.sbatch
        return {name: value for name, value in options.items() if value}

    def _gpu_option(self, resources: Resources, needs: Needs) -> str:
        """[gpu:][TYPE:]COUNT. Only --gpus counts over all nodes."""
        parts = []
        if self.gpu_request == "gres":
            parts.append("gpu")
        if resources.gpu_type:
            parts.append(resources.gpu_type)
        count = needs.gpus if self.gpu_request == "gpus" else needs.ranks
        return ":".join([*parts, str(count)])

    def _memory_option(self, resources: Resources, needs: Needs) -> str:
        rank_megabytes = resources.memory_gb * 1024
        if self.memory_request == "mem":  # for each node
            return f"{math.ceil(rank_megabytes * needs.ranks)}M"
        return f"{math.ceil(rank_megabytes / resources.cpus)}M"


def load_profile(path: Path | None, step_classes: Iterable[type[StepSpec]]) -> Profile:
    """With no path it reads cluster.toml, if there is one. `step_classes` give the stages that it may name."""
    if path is None:
        if not PROFILE_FILE.exists():
            return Profile()
        path = PROFILE_FILE
    profile = validated(Profile, read_toml(path, "profile"), str(path))
    default_needs = {step_class.stage: step_class.default_needs for step_class in step_classes}
    for stage in profile.stages:
        if stage not in default_needs:
            raise InputError(f"{path}: stages.{stage} is not a stage; {choices(stage, default_needs)}.")
        seconds = 60 * profile.resources(stage, default_needs[stage]).minutes
        if seconds - profile.warning_seconds < MIN_WORKING_SECONDS:
            raise InputError(f"{path}: stages.{stage}.minutes leaves no time before the time-limit warning; raise it.")
    return profile
