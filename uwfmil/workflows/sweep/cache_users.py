"""Which studies use a cache, so that what none of them uses can go."""

import getpass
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
from uwfmil.migrations.plans import cache_user_features
from uwfmil.workflows.sweep.feature_set import FeatureSet
from uwfmil.workflows.sweep.steps.head import HeadStep

_RECORD_PATTERN = "[0-9a-f]" * 24 + ".json"


class CacheUser(NamedTuple):
    """A study's folder, and the feature sets that it needs from a cache."""

    folder: Path
    owner: str
    feature_sets: list[FeatureSet]

    @property
    def name(self) -> str:
        return f"{self.folder} ({self.owner})" if self.owner else str(self.folder)

    def stores(self, cache: Path) -> dict[Path, str]:
        """Each folder that it may read, with a few words on what is in it."""
        stores = {}
        for feature_set in self.feature_sets:
            method = feature_set.method
            images = method.images
            stores[prepared_store(cache, images).folder] = f"images, {images.colour} at size {images.size}"

            if method.tunes_whole_encoder:  # it stores nothing else
                continue
            weights = feature_set.weights
            if not weights.sha256:  # it was planned while they were training
                with suppress(InputError, WorkError, OSError):
                    weights = verified(weights)
            kind = "tokens" if method.tunes_encoder else "features"
            for precision in PRECISIONS:
                store = feature_store(cache, method, weights, precision)
                stores[store.folder] = f"{kind}, {weights.name}, {precision}"
        return stores


def register(cache: Path, out: Path, plan: Plan) -> None:
    """Notes in the cache what a study needs, for other users, who may not be able to read its plan."""
    feature_sets = [feature_set.model_dump(mode="json") for feature_set in _feature_sets(plan)]
    record = {"folder": str(out), "owner": getpass.getuser(), "features": feature_sets}
    write_shared_json(cache / "users" / f"{key_of(out)}.json", record)


def users_of(cache: Path) -> list[CacheUser]:
    registered = []
    for path in sorted((cache / "users").glob(_RECORD_PATTERN)):
        record = read_json_if_there(path)
        if record:
            feature_sets = [FeatureSet(**fields) for fields in cache_user_features(record)]
            registered.append(CacheUser(Path(record["folder"]), record["owner"], feature_sets))
    # A sweep that has been moved, with its cache inside, is registered under its old path only.
    if all(user.folder.resolve() != cache.parent.resolve() for user in registered):
        registered.append(CacheUser(cache.parent, "", []))
    current = [_with_current_needs(user, cache) for user in registered]
    return [user for user in current if user.feature_sets]


def _with_current_needs(user: CacheUser, cache: Path) -> CacheUser:
    """By the study's latest plan. If that cannot be read, what it registered still holds."""
    ledger = Ledger(user.folder / STATE)
    try:
        if not ledger.exists():
            return user._replace(feature_sets=[])
        plan, _ = ledger.current()
    except (PermissionError, DamagedFile):
        return user
    in_this_cache = [each for each in _feature_sets(plan) if (user.folder / each.cache).resolve() == cache.resolve()]
    return user._replace(feature_sets=in_this_cache)


def _feature_sets(plan: Plan) -> list[FeatureSet]:
    by_arm = {(head.encoder, head.variant): head.features for _, head in plan.steps(HeadStep)}
    return [member for features in by_arm.values() for member in features.members]
