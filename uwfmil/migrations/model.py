"""Model files of formats 1 and 2, which held one head, and cards that give their figures in words alone."""

import re

from uwfmil.core.files import Json

_AIM = re.compile(r"For a (sensitivity|specificity) of (0\.\d+) by image")


def upgrade_card(card: Json, version: int) -> Json:
    """The card as format 3 has it."""
    card = dict(card)
    aim = _AIM.search(card.get("description", ""))
    if aim and "promise" not in card:
        card["promise"] = {"aim": [aim[1], float(aim[2])]}
    if version >= 3:
        return card
    # The one head's arrays have no prefix, and its outputs are used as they are.
    card["members"] = [{"prefix": "", "scale": [], "shift": []}]
    # Columns were recorded only where --target had named them, and no --map or --drop was.
    columns = card.pop("columns", [])
    if columns:
        card["labels"] = {"columns": columns}
    return card
