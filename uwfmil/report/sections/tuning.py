"""What Methods says of an encoder that was tuned whole."""

from uwfmil.core.files import Json
from uwfmil.core.messages import counted, metric_title
from uwfmil.encoders.settings import COLOUR_JITTER, MAX_SHIFT, MAX_ZOOM
from uwfmil.method import Method
from uwfmil.report.results.collected import ArmResults
from uwfmil.targets.base import Target


def training_text(arms: list[ArmResults], target: Target) -> str:
    """Of arms that differ in their encoders alone."""
    method = arms[0].method
    head = method.head
    loss = head.solver.loss(target).phrase
    if head.class_weights and target.has_classes:
        loss = f"class-weighted {loss}"
    epochs = counted(head.epochs, "epoch")
    if head.patience < head.epochs:
        epochs = f"at most {epochs}, stopping after {head.patience} without a gain"
    sentences = [
        f"The whole encoder and a head, ending in layer normalisation and a linear layer, were trained on {loss} for "
        f"{epochs}, with AdamW ({counted(head.batch_size, 'example')} a step, weight decay "
        f"{method.finetune.weight_decay:g} on the encoder's weight matrices, gradients clipped to a norm of 1).",
        f"Learning rates rose over the first {method.finetune.warmup:.0%} of the steps, and then fell to zero along a "
        f"cosine. Their peaks were {'; '.join([f'{head.learning_rate:g} for the head', *_encoder_rates(arms)])}.",
        *_resizing_sentences(arms),
        *_augmentation_sentences(method),
        f"The epoch with the best validation {metric_title(target.primary)} was kept.",
    ]
    if method.averages_flips:
        sentences.append("To predict, its features were averaged over the input and its three flips.")
    return " ".join(sentences)


def _as_run(arms: list[ArmResults]) -> dict[str, Json]:
    """By encoder, what only a run can know, since it depends on the network."""
    return {arm.encoder: arm.runs[0].about["tuning"] for arm in arms if arm.runs}


def _encoder_rates(arms: list[ArmResults]) -> list[str]:
    phrases = []
    for encoder, tuning in _as_run(arms).items():
        phrase = f"{tuning['learning_rate']:g} for {encoder}"
        if tuning["layer_decay"] < 1:
            phrase += f", with a layer-wise decay of {tuning['layer_decay']:g}"
        phrases.append(phrase)
    return phrases


def _resizing_sentences(arms: list[ArmResults]) -> list[str]:
    sizes = {encoder: tuning["input_size"] for encoder, tuning in _as_run(arms).items()}
    wanted = arms[0].method.tiles.size
    return [f"For {encoder}, the input was resized to {size} px." for encoder, size in sizes.items() if size != wanted]


def _augmentation_sentences(method: Method) -> list[str]:
    sentences = []
    if method.finetune.augment != "none":
        turning = "mirrored and rotated by any angle, " if method.finetune.augment == "full" else ""
        colours = "brightness, contrast and saturation" if method.images.channels == 3 else "brightness and contrast"
        sentences.append(
            f"In training, each input was at random {turning}zoomed by up to {MAX_ZOOM:.0%} and shifted by up to "
            f"{MAX_SHIFT:.0%}, and its {colours} were changed by up to {COLOUR_JITTER:.0%}."
        )
    if method.head.dropout:
        sentences.append(f"Instance dropout was {method.head.dropout:g}.")
    return sentences
