"""Every pretraining method, with its defaults. Planning reads this without torch, so each class goes by its name."""

from typing import Literal, NamedTuple


class MethodDefaults(NamedTuple):
    """The settings whose defaults depend on the method and on whether there is a start."""

    epochs: int
    batch_size: int
    learning_rate: float  # at that batch size
    crops: int
    micro_batch: int
    encoder_rate: float = 1.0
    frozen_share: float = 0.0
    adapt: Literal["lora", "full"] = "lora"
    max_black: float = 0.3


class PretextEntry(NamedTuple):
    """One value of the `method` setting."""

    class_path: str  # module:class
    from_scratch: MethodDefaults | None  # None if it must have a start
    from_a_start: MethodDefaults
    own_settings: tuple[str, ...]  # which no other method reads


PRETEXTS = {
    "mae": PretextEntry(
        "uwfmil.pretrain.methods.mae:MaskedAutoencoder",
        from_scratch=MethodDefaults(epochs=50, batch_size=128, learning_rate=1e-5, crops=8, micro_batch=256),
        from_a_start=MethodDefaults(
            epochs=10, batch_size=128, learning_rate=3e-4, crops=8, micro_batch=64, encoder_rate=0.1, frozen_share=0.1
        ),
        own_settings=("mask_ratio", "normalise_targets"),
    ),
    "dino": PretextEntry(
        "uwfmil.pretrain.methods.dino:SelfDistillation",
        from_scratch=MethodDefaults(epochs=50, batch_size=256, learning_rate=5e-4, crops=4, micro_batch=16),
        from_a_start=MethodDefaults(
            epochs=10, batch_size=64, learning_rate=5e-4, crops=2, micro_batch=16, encoder_rate=0.1, frozen_share=0.1
        ),
        own_settings=("local_views", "prototypes", "teacher_momentum"),
    ),
    "distil": PretextEntry(
        "uwfmil.pretrain.methods.distil:Distillation",
        from_scratch=None,
        from_a_start=MethodDefaults(
            epochs=10,
            batch_size=32,
            learning_rate=1e-3,
            crops=4,
            micro_batch=32,
            encoder_rate=0.4,
            adapt="full",
            max_black=0.9,
        ),
        own_settings=("teacher", "keep_teacher", "zoom"),
    ),
}
METHODS_FROM_SCRATCH = [name for name, entry in PRETEXTS.items() if entry.from_scratch]
