"""What earlier releases left in a sweep's folder."""

import re

from uwfmil.core.keys import HASH_MARK


def shared_model_folder(folder: str) -> str:
    """Where the releases kept these models: names that cleaned to the same file name shared one folder."""
    return re.sub(f"{HASH_MARK}[0-9a-f]+", "", folder)
