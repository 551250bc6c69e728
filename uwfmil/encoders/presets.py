"""Short names for the encoders that studies often use."""

from uwfmil.encoders.weights import Weights

PRESETS = {
    preset.name: preset
    for preset in (
        Weights(name="vit-b-mae", library="timm", architecture="vit_base_patch16_224.mae", pooling="mean"),
        Weights(name="vit-b-supervised", library="torchvision", architecture="vit_b_16", pooling="cls"),
        Weights(name="vit-b-dino", library="timm", architecture="vit_base_patch16_224.dino", pooling="cls"),
        Weights(name="vit-b-dinov3", library="timm", architecture="vit_base_patch16_dinov3.lvd1689m", pooling="mean"),
        Weights(name="resnet50", library="torchvision", architecture="resnet50", pooling="mean"),
        Weights(name="resnet18", library="torchvision", architecture="resnet18", pooling="mean"),
    )
}
