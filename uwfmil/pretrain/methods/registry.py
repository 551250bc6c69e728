"""Every pretraining method, with the defaults that suit it. Planning reads this, so each class goes by its name."""

from typing import Any, NamedTuple


class Usual(NamedTuple):
    epochs: int
    batch_size: int
    learning_rate: float  # at that batch size
    crops: int
    micro_batch: int


class Approach(NamedTuple):
    pretext: str  # module:class
    from_scratch: Usual
    from_a_start: Usual
    own_settings: tuple[str, ...]  # which no other method reads
    # A crop's work by default, for --dry-run. A backward pass counts as two forward ones.
    tokens: int  # through the encoder
    other_products: float  # multiply-adds in the rest


PRETEXTS = {
    "mae": Approach(
        "uwfmil.pretrain.methods.mae:MaskedAutoencoder",
        from_scratch=Usual(epochs=50, batch_size=128, learning_rate=1e-5, crops=8, micro_batch=256),
        from_a_start=Usual(epochs=10, batch_size=128, learning_rate=3e-4, crops=8, micro_batch=64),
        own_settings=("mask_ratio", "normalise_targets"),
        tokens=3 * 50,
        other_products=17e9,
    ),
    "dino": Approach(
        "uwfmil.pretrain.methods.dino:Distillation",
        from_scratch=Usual(epochs=50, batch_size=256, learning_rate=5e-4, crops=4, micro_batch=16),
        from_a_start=Usual(epochs=10, batch_size=64, learning_rate=5e-4, crops=2, micro_batch=16),
        own_settings=("local_views", "prototypes", "teacher_momentum"),
        tokens=4 * 2 * 197 + 3 * 8 * 37,
        other_products=3e9,
    ),
}


def usual_for(settings: dict[str, Any]) -> Usual:
    approach = PRETEXTS[settings["method"]]
    return approach.from_a_start if settings["init"] else approach.from_scratch
