"""Which studies use a cache, so that what none of them uses can go."""

import getpass
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from uwfmil.cluster.graph import Plan
from uwfmil.cluster.ledger import STATE, Ledger
from uwfmil.core.errors import InputError, WorkError
from uwfmil.core.files import DamagedFile, read_json_if_there, write_shared_json
from uwfmil.core.keys import key_of
from uwfmil.encoders.pinning import verified
from uwfmil.features.cache import PRECISIONS, feature_store, prepared_store
from uwfmil.workflows.sweep.feature_set import FeatureSet
from uwfmil.workflows.sweep.steps.head import HeadStep


class CacheUser(NamedTuple):
    folder: Path
    owner: str
    features: list[FeatureSet]

    def stores(self, cache: Path) -> Iterator[tuple[Path, str]]:
        """Each folder that it may read, and what is in it."""
        for each in self.features:
            images, weights = each.method.images, each.weights
            yield prepared_store(cache, images).folder, f"images, {images.colour} at size {images.size}"
            with suppress(InputError, WorkError, OSError):
                weights = weights if weights.sha256 else verified(weights)  # it was planned while they were training
            for precision in PRECISIONS:
                kind = "tokens" if each.method.finetune.blocks else "features"
                yield (
                    feature_store(cache, each.method, weights, precision).folder,
                    f"{kind}, {weights.name}, {precision}",
                )


def _feature_sets(plan: Plan) -> list[FeatureSet]:
    return list({(step.encoder, step.variant): step.features for _, step in plan.steps(HeadStep)}.values())


def register(cache: Path, out: Path, plan: Plan) -> None:
    """The record stands in for the study's plan, where another user cannot read that."""
    features = [each.model_dump(mode="json") for each in _feature_sets(plan)]
    record = {"folder": str(out), "owner": getpass.getuser(), "features": features}
    write_shared_json(cache / "users" / f"{key_of(out)}.json", record)


def users_of(cache: Path) -> list[CacheUser]:
    records = filter(None, map(read_json_if_there, sorted((cache / "users").glob("*.json"))))
    found = [CacheUser(Path(r["folder"]), r["owner"], [FeatureSet(**f) for f in r["features"]]) for r in records]
    if all(user.folder.resolve() != cache.parent.resolve() for user in found):  # it has moved, with its cache inside
        found.append(CacheUser(cache.parent, "", []))
    return [now for user in found if (now := _as_it_is_now(user, cache)).features]


def _as_it_is_now(user: CacheUser, cache: Path) -> CacheUser:
    try:
        ledger = Ledger(user.folder / STATE)
        planned = _feature_sets(ledger.current()[0]) if ledger.exists() else []
    except (PermissionError, DamagedFile):
        return user
    return user._replace(features=[f for f in planned if (user.folder / f.cache).resolve() == cache.resolve()])
