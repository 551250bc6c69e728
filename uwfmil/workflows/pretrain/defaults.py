"""The defaults that only the planner can work out, since they depend on the start or on the number of images."""

from pathlib import Path

from uwfmil.core.files import Json
from uwfmil.encoders.sources.registry import parse_encoder, source_of
from uwfmil.pretrain.schedule import Schedule
from uwfmil.pretrain.settings import Pretraining

MAX_KEPT_CROPS = 20_000  # 6 GB of a ViT-B's tokens. With more images than that, fresh crops are worth a teacher's time


def default_method(given: Json) -> str:
    """For these settings, which name no method. A start goes on with its own kind of objective."""
    if given.get("teacher"):
        return "distil"
    if not given.get("init"):
        return "mae"
    start = parse_encoder(str(given["init"]), Path.cwd())
    return "dino" if source_of(start).learnt_from_a_teacher(start) else "mae"


def suited_to_length(settings: Pretraining, images: int) -> Pretraining:
    """For a run on so many training images. What the user has set stays."""
    derived: Json = {}
    if settings.method == "dino":
        derived["teacher_momentum"] = Schedule(settings, images).suitable_momentum()
    if settings.method == "distil":
        derived["keep_teacher"] = settings.epochs > 1 and images * settings.crops <= MAX_KEPT_CROPS
    unset = {name: value for name, value in derived.items() if name not in settings.model_fields_set}
    return settings.model_copy(update=unset)
