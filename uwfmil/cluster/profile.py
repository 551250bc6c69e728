"""A cluster profile: everything about a site, and nothing that changes a result."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, StrictBool, model_validator

from uwfmil.cluster.graph import Stage
from uwfmil.core.config import Settings, read_toml, validated
from uwfmil.core.errors import choices

DEFAULT_FILE = Path("cluster.toml")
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
    throttle: PositiveInt | None = None
    sbatch: dict[Option, StrictBool | Word] = {}

    @model_validator(mode="after")
    def _leaves_ours(self) -> Self:
        if taken := [name for name in self.sbatch if name in RESERVED]:
            raise ValueError(f"uwfmil sets --{taken[0]} itself; remove it from sbatch")
        return self


class Resources(Where):
    minutes: PositiveInt = 60
    cpus: PositiveInt = 2  # a rank
    memory_gb: PositiveFloat = 8  # a rank
    pack: PositiveInt = 1


DEFAULTS: dict[str, dict[str, Any]] = {
    "prepare": {"cpus": 4},
    "split": {},
    "weights": {"cpus": 1, "memory_gb": 1},
    "encode": {"cpus": 4, "memory_gb": 12},
    "head": {"minutes": 120},
    "merge": {"memory_gb": 12},
    "scan": {"cpus": 4, "memory_gb": 4},
    "select": {"memory_gb": 4},
    "pack": {"cpus": 4, "memory_gb": 4},
    "index": {"memory_gb": 4},
    "pretrain": {"minutes": 240, "cpus": 8, "memory_gb": 16},
}


class Profile(Where):
    device: Literal["cuda", "cpu"] = "cuda"
    cpu_partition: Word | None = None
    gpu_request: Literal["gres", "gpus-per-node", "gpus"] = "gres"
    memory_request: Literal["mem", "mem-per-cpu", "none"] = "mem"
    setup: list[str] = []
    python: list[Word] = []
    max_submit: PositiveInt | None = None
    max_array_size: PositiveInt | None = None
    max_requeues: NonNegativeInt = 20
    warning_seconds: PositiveInt = 90
    stages: dict[str, Resources] = {}

    @model_validator(mode="after")
    def _usable(self) -> Self:
        for name in self.stages:
            if name not in DEFAULTS:
                raise ValueError(f"stages.{name} is not a stage; {choices(name, DEFAULTS)}")
            # Slurm may send the warning up to a minute early.
            if self.resources(name, True).minutes * 60 < self.warning_seconds + 120:
                raise ValueError(f"stages.{name}.minutes leaves no time before the time-limit warning; raise it")
        return self

    def resources(self, stage: str, gpu: bool) -> Resources:
        general = {name: getattr(self, name) for name in Where.model_fields}
        if not gpu and self.cpu_partition:  # a constraint that picks a GPU model would match no node there
            general |= {"partition": self.cpu_partition, "constraint": None}
        own = self.stages.get(stage, Resources()).model_dump(exclude_unset=True)
        return Resources(**{**general, **DEFAULTS[stage], **own, "sbatch": self.sbatch | own.get("sbatch", {})})

    def sbatch_options(self, name: str, stage: Stage) -> dict[str, object]:
        asked = self.resources(name, stage.gpu)
        options: dict[str, object] = {key: getattr(asked, key) for key in ("partition", "account", "qos", "constraint")}
        if stage.gpu:
            count = stage.ranks * (stage.nodes if self.gpu_request == "gpus" else 1)
            kind = f"{asked.gpu_type}:" if asked.gpu_type else ""
            options[self.gpu_request] = ("gpu:" if self.gpu_request == "gres" else "") + f"{kind}{count}"
        if self.memory_request != "none":
            share = stage.ranks if self.memory_request == "mem" else 1 / asked.cpus
            options[self.memory_request] = f"{math.ceil(asked.memory_gb * 1024 * share)}M"
        options |= {"requeue": True, "kill-on-invalid-dep": "yes", **asked.sbatch}
        return {key: value for key, value in options.items() if value not in (None, False, "")}


def load_profile(path: Path | None) -> Profile:
    if path is None and not DEFAULT_FILE.exists():
        return Profile()
    return validated(Profile, read_toml(path or DEFAULT_FILE, "profile"), str(path or DEFAULT_FILE))
