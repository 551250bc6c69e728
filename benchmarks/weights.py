"""Real ViT-B weights in timm's layout, converted from google/vit-base-patch16-224."""

from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from uwfmil.encoders.pinning import pin
from uwfmil.encoders.sources.registry import parse_encoder
from uwfmil.encoders.weights import Weights

VIT_B = "vit_base_patch16_224.orig_in21k_ft_in1k"
RENAMED = {
    "vit.": "",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.": "",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "attention.attention": "attn",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layernorm": "norm",
    "classifier": "head",
}


def vit_b(scratch: Path) -> Weights:
    state = {}
    for name, value in load_file(hf_hub_download("google/vit-base-patch16-224", "model.safetensors")).items():
        for old, new in RENAMED.items():
            name = name.replace(old, new)
        state[name] = value
    for name in [name for name in state if ".query." in name]:
        parts = [state.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        state[name.replace("query", "qkv")] = torch.cat(parts)
    save_file(state, path := str(scratch / "vit-b.safetensors"))
    return pin(parse_encoder(f"timm:{VIT_B}", scratch).model_copy(update={"path": path}))


def plain_timm(weights: Weights, device: torch.device) -> torch.nn.Module:
    model = timm.create_model(weights.architecture)
    model.load_state_dict(load_file(weights.path))
    model.reset_classifier(0)
    return model.eval().requires_grad_(False).to(device)
