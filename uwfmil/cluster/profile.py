"""A cluster profile: everything about a site, and nothing that changes a result."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, StrictBool, model_validator

from uwfmil.cluster.step import Needs, Step
from uwfmil.core.config import Count, Settings, SmallCount, read_toml, validated
from uwfmil.core.errors import InputError, choices

PROFILE_FILE = Path("cluster.toml")
# We set these ourselves, and tracking jobs depends on them.
RESERVED = ("job-name", "array", "dependency", "output", "error", "signal", "wrap", "kill-on-invalid-dep")


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("a value cannot hold a line break; put shell commands in setup")
    return text


Word = Annotated[str, AfterValidator(_one_line)]
Option = Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]*$")]


class Where(Settings):
    partition: Word | None = None
    account: Word | None = None
    qos: Word | None = None
    constraint: Word | None = None
    gpu_type: Word | None = None
    throttle: Count | None = None
    sbatch: dict[Option, StrictBool | Word] = {}

    @model_validator(mode="after")
    def _leaves_ours(self) -> Self:
        if taken := [name for name in self.sbatch if name in RESERVED]:
            raise ValueError(f"uwfmil sets --{taken[0]} itself; remove it from sbatch")
        return self


class Resources(Where):
    minutes: Count = 60
    cpus: SmallCount = 2  # a rank
    memory_gb: Annotated[float, Field(gt=0, le=100_000)] = 8  # a rank
    pack: Count = 1


class Profile(Where):
    device: Literal["cuda", "cpu"] = "cuda"
    cpu_partition: Word | None = None
    gpu_request: Literal["gres", "gpus-per-node", "gpus"] = "gres"
    memory_request: Literal["mem", "mem-per-cpu", "none"] = "mem"
    setup: list[str] = []
    python: list[Word] = []
    max_submit: Count | None = None
    max_array_size: Count | None = None
    max_requeues: Annotated[int, Field(ge=0, le=1_000_000)] = 20
    warning_seconds: Count = 90
    stages: dict[str, Resources] = {}

    def resources(self, stage: str, needs: Needs) -> Resources:
        general = {name: getattr(self, name) for name in Where.model_fields}
        general |= {"minutes": needs.minutes, "cpus": needs.cpus, "memory_gb": needs.memory_gb}
        if not needs.gpu and self.cpu_partition:  # a constraint that picks a GPU model would match no node there
            general |= {"partition": self.cpu_partition, "constraint": None}
        own = self.stages.get(stage, Resources()).model_dump(exclude_unset=True)
        return Resources(**{**general, **own, "sbatch": self.sbatch | own.get("sbatch", {})})

    def sbatch_options(self, stage: str, needs: Needs) -> dict[str, object]:
        asked = self.resources(stage, needs)
        options: dict[str, object] = {key: getattr(asked, key) for key in ("partition", "account", "qos", "constraint")}
        if needs.gpu:
            count = needs.ranks * (needs.nodes if self.gpu_request == "gpus" else 1)
            kind = f"{asked.gpu_type}:" if asked.gpu_type else ""
            options[self.gpu_request] = ("gpu:" if self.gpu_request == "gres" else "") + f"{kind}{count}"
        if self.memory_request != "none":
            share = needs.ranks if self.memory_request == "mem" else 1 / asked.cpus
            options[self.memory_request] = f"{math.ceil(asked.memory_gb * 1024 * share)}M"
        options |= {"requeue": True, "kill-on-invalid-dep": "yes", **asked.sbatch}
        return {key: value for key, value in options.items() if value not in (None, False, "")}


def load_profile(path: Path | None, steps: Iterable[type[Step]]) -> Profile:
    """`steps` are those that its stages may name."""
    if path is None and not PROFILE_FILE.exists():
        return Profile()
    path, usual = path or PROFILE_FILE, {step.stage: step.default_needs for step in steps}
    profile = validated(Profile, read_toml(path, "profile"), str(path))
    for name in profile.stages:
        if name not in usual:
            raise InputError(f"{path}: stages.{name} is not a stage; {choices(name, usual)}.")
        # Slurm may send the warning up to a minute early.
        if profile.resources(name, usual[name]).minutes * 60 < profile.warning_seconds + 120:
            raise InputError(f"{path}: stages.{name}.minutes leaves no time before the time-limit warning; raise it.")
    return profile
