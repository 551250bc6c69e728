"""Reads a study's file, lays the flags and --set over it, and checks the settings. definition.py makes runs of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uwfmil.cohort.settings import as_tables
from uwfmil.core.config import merged, nested, read_toml, validated
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json
from uwfmil.workflows.sweep.settings import Study

STUDY_FILE = Path("uwfmil.toml")


def load_study(path: Path | None, data_flags: Mapping[str, Any], overrides: Mapping[str, Any]) -> tuple[Study, Path]:
    """The checked settings, with absolute paths to the data, and the folder that the file's other paths start from."""
    if path is None and "source" not in data_flags:
        if not STUDY_FILE.exists():
            raise InputError(f"There is no {STUDY_FILE} here; give --data, name a study file, or run `uwfmil init`.")
        path = STUDY_FILE

    content: Json = {}
    base = Path.cwd()
    if path:
        base = path.absolute().parent
        content = _with_absolute_paths(_with_target_tables(read_toml(path, "study")), base)
    content = _with_data_flags(content, data_flags)
    content = merged(content, _with_target_tables(nested(overrides)))
    content = _with_absolute_paths(content, Path.cwd())

    # The encoders that a study describes are the ones that it uses, unless it lists others.
    described = table_or_empty(content.get("encoders"))
    if described:
        content = merged({"sweep": {"encoders": list(described)}}, content)

    study = validated(Study, content, str(path or "Settings"))
    if not study.datasets:
        raise InputError(f"{path} names no data; add a [datasets.NAME] table with a source, or give --data.")
    return study, base


def table_or_empty(value: object) -> Json:
    """What should be a table and is not counts as empty here. Validation reports it later."""
    return value if isinstance(value, dict) else {}


def _with_target_tables(content: Json) -> Json:
    """Turns each list of targets into a table, so that merging in one target's setting leaves the others in place."""
    for name, spec in table_or_empty(content.get("datasets")).items():
        if "targets" in table_or_empty(spec):
            content = merged(content, {"datasets": {name: {"targets": as_tables(spec["targets"])}}})
    return content


def _with_data_flags(content: Json, data_flags: Mapping[str, Any]) -> Json:
    """--data replaces the study's data sets. Without it, the other flags apply to each of them."""
    flags = dict(data_flags)
    if "targets" in flags:
        flags["targets"] = as_tables(flags["targets"])
    if "source" in flags:
        source = Path(flags["source"]).expanduser().absolute()
        name = source.resolve().name if source.is_dir() else source.stem
        return {**content, "datasets": {name: flags}}
    if not isinstance(content.get("datasets"), dict):
        return content
    datasets = {name: _dataset_with_flags(spec, flags) for name, spec in content["datasets"].items()}
    return {**content, "datasets": datasets}


def _dataset_with_flags(spec: Any, flags: Mapping[str, Any]) -> Any:
    """--allow adds to a study's list, and --target chooses among its targets, which keep their settings."""
    if not isinstance(spec, dict):
        return spec
    result = merged(spec, flags)
    if "allow" in flags and isinstance(spec.get("allow"), list):
        result["allow"] = spec["allow"] + flags["allow"]
    if "targets" in flags:
        result["targets"] = {name: result["targets"][name] for name in flags["targets"]}
    return result


def _with_absolute_paths(content: Json, base: Path) -> Json:
    def absolute(path: str) -> str:
        return str(base / Path(path).expanduser())

    for name, spec in table_or_empty(content.get("datasets")).items():
        for setting in ("source", "image_root"):
            path = table_or_empty(spec).get(setting)
            if isinstance(path, str):
                content = merged(content, {"datasets": {name: {setting: absolute(path)}}})
    sweep = table_or_empty(content.get("sweep"))
    for name, path in table_or_empty(sweep.get("weights")).items():
        if isinstance(path, str):
            content = merged(content, {"sweep": {"weights": {name: absolute(path)}}})
    return content
