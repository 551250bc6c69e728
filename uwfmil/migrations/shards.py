"""Older shard sets. Their tars and index.json are read as they are, so only the record of origin needs work."""

from pathlib import PurePath

from uwfmil.core.files import Json


def upgrade_origin(record: Json, state_folder: str) -> Json:
    """private/state/origin.json. `state_folder` is where the set's last job says that it ran, or empty."""
    if not record or "pillow_png" in record:
        return record
    return {
        "origin": record["origin"],
        "folder": str(PurePath(state_folder).parent.parent) if state_folder else "",
        # Shards of version 1 have Pillow's PNG filters. Release 8465f5d wrote no other kind, and so does not say.
        "pillow_png": record.get("first_format", True),
    }
