"""Plans in state format 1.

Release 8465f5d stored untyped inputs. Release c35ff6e stored each step's fields and the path of its class.
A plan of the first is turned into the fields of the second, and `UPGRADES` turns those into today's.
"""

from collections.abc import Callable, Iterator

from uwfmil.core.files import Json

# When you rename a step's field, or change what a missing one means, add a line to its stage's function in UPGRADES.
# Tasks share their nested tables, so build new ones: never change a table in place.


def _feature_set(features: Json) -> Json:
    return _renamed(features, token="weights_id")


def cache_user_features(record: Json) -> list[Json]:
    """The feature sets in a cache's record of one of its users, which are stored as a plan's are."""
    if record["version"] >= 2:
        return record["features"]
    return [_feature_set(features) for features in record["features"]]


def _split(inputs: Json) -> Json:
    return _renamed(inputs, identity="data_key", unmoved="first_cohort")


def _await_weights(inputs: Json) -> Json:
    return _renamed(inputs, token="weights_id")


def _encode(inputs: Json) -> Json:
    return inputs | {"features": _feature_set(inputs["features"])}


def _head(inputs: Json) -> Json:
    inputs = _renamed(inputs, place="arm_number")
    inputs.pop("needs_validation", None)  # only a task that is about to run asks
    return inputs | {"features": _feature_set(inputs["features"])}


def _train(inputs: Json) -> Json:
    return inputs | {"head": _head(inputs["head"])}


def _shard(inputs: Json) -> Json:
    return _renamed(inputs, how="settings", first_format="pillow_png")


def _pretrain(inputs: Json) -> Json:
    return _renamed(inputs, how="settings")


UPGRADES: dict[str, Callable[[Json], Json]] = {
    "split": _split,
    "weights": _await_weights,
    "encode": _encode,
    "head": _head,
    "train": _train,
    "scan": _shard,
    "select": _shard,
    "pack": _shard,
    "index": _shard,
    "pretrain": _pretrain,
}


def _renamed(table: Json, **new_names: str) -> Json:
    return {new_names.get(name, name): value for name, value in table.items()}


def upgrade_plan(content: Json) -> Json:
    """A stored plan of any format, in today's. `Plan.stored` describes the layout."""
    if content["version"] >= 2:
        return content
    read_tasks = _tasks_of_8465f5d if "shared" in content else _tasks_of_c35ff6e
    values: list[object] = []
    templates: list[Json] = []
    rows = []
    for task in read_tasks(content):
        inputs = task["inputs"]
        if inputs and task["stage"] in UPGRADES:
            inputs = UPGRADES[task["stage"]](inputs)
        value_indices = list(range(len(values), len(values) + len(inputs)))
        values.extend(inputs.values())
        rows.append([task["id"], task["key"], len(templates), value_indices])
        templates.append(
            {
                "stage": task["stage"],
                "group": task["group"],
                "after": task["after"],
                "awaited_folder": task["gate"],
                "runs_after_failure": task["tolerant"],
                "needs": task["needs"],
                "inputs": list(inputs),
            }
        )
    return {"code": content["code"], "values": values, "templates": templates, "tasks": rows}


def _tasks_of_c35ff6e(content: Json) -> Iterator[Json]:
    """Each task kept only the inputs that differed from those of the task before it."""
    need_names = ("runs_in", "minutes", "cpus", "memory_gb", "gpu", "ranks", "nodes")
    previous: Json = {}
    for record in content["tasks"]:
        inherited = previous["inputs"] if previous.get("maker") == record["maker"] else {}
        needs = dict(zip(need_names, record["needs"], strict=True))
        previous = record | {"needs": needs, "inputs": inherited | record["inputs"]}
        yield previous


def _tasks_of_8465f5d(content: Json) -> Iterator[Json]:
    for name, stage, key, group, after, own_inputs, gate in content["tasks"]:
        runs_in, gpu, tolerant, ranks, nodes = content["stages"][stage]
        yield {
            "id": name,
            "stage": stage,
            "key": key,
            "group": group,
            "after": after,
            "gate": gate,
            "tolerant": tolerant,
            "needs": {"runs_in": runs_in, "gpu": gpu, "ranks": ranks, "nodes": nodes},
            "inputs": _fields_of_8465f5d(stage, content["shared"] | own_inputs),
        }


def _fields_of_8465f5d(stage: str, inputs: Json) -> Json:
    """The fields of the steps that `status`, `report` and the like read. The others get none.

    No task of such a plan is ever run: a command that is run again plans anew, and finds the same keys done.
    """

    def copied(*names: str) -> Json:
        return {name: inputs[name] for name in names}

    if stage == "split":
        cohort = inputs["cohorts"][inputs["dataset"]]
        return copied("dataset", "manifests", "shards") | {"cohort": cohort, "identity": ""}
    if stage == "head":
        cohort = inputs["cohorts"][inputs["dataset"]]
        features = inputs["encoders"][inputs["encoder"]] | copied("cache", "device")
        features["method"] = inputs["methods"][inputs["method"]]
        fields = copied("dataset", "variant", "seed", "fold", "split", "cached", "checkpoint_seconds")
        return fields | {"cohort": cohort, "features": features, "data": ""}
    if stage == "merge":
        return copied("report", "base_variant", "draw") | {"runs": ""}
    if stage == "pretrain":
        settings = inputs["settings"]
        if settings["init"]:  # it trained all of an encoder that it started from, at one rate
            settings = settings | {"adapt": "full", "encoder_rate": 1, "frozen_share": 0}
        return copied("shards", "index", "device", "init") | {"how": settings, "id": ""}
    return {}
