"""Model files of formats 1 and 2, which held one head."""

from uwfmil.core.files import Json


def upgrade_card(card: Json, version: int) -> Json:
    """The card as format 3 has it."""
    if version >= 3:
        return card
    card = dict(card)
    # The one head's arrays have no prefix, and its outputs are used as they are.
    card["members"] = [{"prefix": "", "scale": [], "shift": []}]
    # Columns were recorded only where --target had named them, and no --map or --drop was.
    columns = card.pop("columns", [])
    if columns:
        card["labels"] = {"columns": columns}
    return card
