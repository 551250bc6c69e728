"""Reads TOML files and --set into checked settings, and explains what is wrong with them."""

import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from uwfmil.core.errors import InputError, choices
from uwfmil.core.files import Json, check_version
from uwfmil.core.text import read_text


class Settings(BaseModel):
    """The base of every group of settings: it cannot be changed, and refuses names that it does not know."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )


Model = TypeVar("Model", bound=BaseModel)
# Every number has a limit, far above real use, so that a slip is refused before it takes the machine's memory.
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
SmallCount = Annotated[int, Field(ge=1, le=4096)]
Rate = Annotated[float, Field(gt=0, le=10**12)]
Seconds = Annotated[float, Field(ge=0, le=10**9)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
SignedSeed = Annotated[int, Field(gt=-(2**63), lt=2**63)]
MAX_SEEDS = 1000
Seeds = Annotated[list[Seed], Field(max_length=MAX_SEEDS)]


def added(default: Any) -> Any:
    """A field that was added after a release. It is not dumped at its default, so that stored keys still match."""
    return Field(default, exclude_if=lambda value: value == default)


def one_of(names: Collection[str]) -> AfterValidator:
    """For a setting whose values are the names in a registry."""

    def known(name: str) -> str:
        if name not in names:
            raise ValueError(f"there is no {name!r}; {choices(name, names)}")
        return name

    return AfterValidator(known)


def read_toml(path: Path, kind: str) -> Json:
    """`kind` is the name of its format, whose version is checked."""
    if not path.is_file():
        raise InputError(
            f"There is no file {path}; check the path. `uwfmil init` writes a study and a profile, "
            "and the examples in launch/ and slurm/ are in uwfmil's repository."
        )
    try:
        content = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}; retype that line with plain spaces, "
            "text in straight quotes, and / in paths."
        ) from None
    check_version(kind, content.pop("version", 1), path)
    return content


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Json:
    """Tables are merged at every depth. Any other value in `changes` replaces that in `base`."""
    result = dict(base)
    for name, value in changes.items():
        if isinstance(value, Mapping) and isinstance(result.get(name), Mapping):
            result[name] = merged(result[name], value)
        else:
            result[name] = value
    return result


def nested(dotted: Mapping[str, Any]) -> Json:
    """{"head.epochs": 3} as {"head": {"epochs": 3}}."""
    result: Json = {}
    for key, value in dotted.items():
        for quoted, bare in reversed(re.findall(r'"([^"]*)"|([^."]+)', key)):  # a name with a dot in it is quoted
            value = {quoted or bare.strip(): value}
        result = merged(result, value)
    return result


def parse_assignments(assignments: Iterable[str]) -> Json:
    """The values of --set, by their dotted keys."""
    dotted: Json = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment} has no value; write it like --set head.epochs=50.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text.strip()  # the shell has already taken the quotes off a word
        dotted = merged(dotted, {key: value})
    return dotted


def validated(model: type[Model], content: Mapping[str, Any], where: str) -> Model:
    """`where` names the file or the section, for the message."""
    try:
        return model.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{where}: {_explain(model, error)}.") from None


def _explain(model: type[BaseModel], error: ValidationError) -> str:
    """pydantic's first complaint, in the terms of the user's file."""
    first = error.errors()[0]
    # pydantic puts the names of union members among the keys.
    keys = [str(part) for part in first["loc"] if "[" not in str(part) and "constrained" not in str(part)]
    name = ".".join(keys)
    if first["type"] == "extra_forbidden":
        return f"{name} is not a setting; {choices(keys[-1], _field_names(model, keys[:-1]))}"
    if first["type"] == "missing":
        return f"{name} is required; add it"
    if first["type"] == "value_error":
        reason = str(first["ctx"]["error"])
        return f"{name}: {reason}" if name else reason
    return f"{name} cannot be {first['input']!r}; {first['msg'].replace('Input', 'it', 1)}"


def _field_names(model: Any, keys: list[str]) -> list[str]:
    """The settings of the table that these keys lead to."""
    for key in keys:
        fields = getattr(model, "model_fields", None)
        if fields:
            model = fields[key].annotation
        else:  # a dict of tables by the user's own names, such as datasets
            model = get_args(model)[1]
    return list(model.model_fields)
