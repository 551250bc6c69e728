"""The DINOv2 objective, against lightly's losses and a plain forward pass."""

import os

import numpy as np
import pytest
import torch
from pretexts import batch_of, shaken, tiny_pretext

from uwfmil.pretrain.methods.dino_losses import image_loss, koleo_loss, patch_loss, teacher_probabilities
from uwfmil.pretrain.methods.dino_views import block_mask, global_view, local_view

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or some versions call home on import
from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


def assert_same_value_and_gradient(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(loss, inputs, retain_graph=True) for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-3)


def centre_of(loss):
    return next(loss.buffers())


def centred(loss, centre):
    centre_of(loss).copy_(centre)
    return loss


def test_the_image_loss_is_lightlys():
    teacher, student, centre = randn(5, 2, 32).detach(), randn(5, 6, 32), randn(32).detach()
    theirs = centred(DINOLoss(32), centre)(list(teacher.unbind(1)), list(student.unbind(1)), teacher_temp=0.05)
    assert_same_value_and_gradient(
        image_loss(teacher_probabilities(teacher, centre, 0.05), student).mean(), theirs, student
    )


def test_the_patch_loss_is_lightlys():
    mask = torch.arange(16) < torch.tensor([3, 0, 8, 1])[:, None]
    teacher, student, centre = randn(12, 32).detach().flip(0), randn(12, 32), randn(32).detach()
    theirs = centred(IBOTPatchLoss(32), centre)(teacher, student, mask.view(4, 4, 4), teacher_temp=0.05)
    ours = patch_loss(teacher_probabilities(teacher, centre, 0.05), student, mask.nonzero()[:, 0], mask.sum(dim=1))
    assert_same_value_and_gradient(ours.mean(), theirs, student)


def test_koleo_is_lightlys_over_the_usable_crops_of_each_group():
    features, usable = randn(3, 6, 8), torch.arange(6) < torch.tensor([6, 4, 1])[:, None]
    theirs = 6 * KoLeoLoss()(features[0]) + 4 * KoLeoLoss()(features[1, :4])
    assert_same_value_and_gradient(koleo_loss(features, usable).sum(), theirs, features)


def plain_tokens(vit, views, masked=None, mask_token=None):
    """timm's own forward pass, on every token."""
    vit.dynamic_img_size, vit.patch_embed.strict_img_size = True, False
    x = vit.patch_embed(views / 127.5 - 1)
    x = x if masked is None else torch.where(masked[..., None], mask_token, x)
    return vit.norm(vit.blocks(vit._pos_embed(x.unflatten(1, (views.shape[-1] // 16, -1)))))


def test_the_whole_loss_and_the_centres_are_those_of_a_plain_pass_with_lightlys_losses():
    dino = tiny_pretext(method="dino", crops=2)
    shaken(dino.encoder), shaken(dino.teacher_heads)
    batch, teacher, student = batch_of(dino), dino.teacher_heads, dino.heads
    wide, narrow, masked = batch.views["global"].unbind(1), batch.views["local"].unbind(1), batch.views["masked"]
    targets = [plain_tokens(dino.teacher, views) for views in wide]
    found = [plain_tokens(dino.encoder, wide[0]), plain_tokens(dino.encoder, wide[1], masked, dino.mask_token)]
    found += [plain_tokens(dino.encoder, views) for views in narrow]
    image, patch, both = DINOLoss(64), IBOTPatchLoss(64), torch.cat([torch.zeros_like(masked), masked]).view(-1, 14, 14)
    theirs = image([teacher["image"](x[:, 0]) for x in targets], [student["image"](x[:, 0]) for x in found], 0.04)
    patches = teacher["patch"](targets[1][:, 1:][masked]), student["patch"](found[1][:, 1:][masked])
    theirs = theirs + patch(*patches, both) + 0.1 * KoLeoLoss()(found[0][:, 0])
    sums = dino(batch)
    assert_same_value_and_gradient(sums["loss"] / 4, theirs, [dino.mask_token, dino.encoder.blocks[0].attn.qkv.weight])
    dino.after_step(sums, 4, 50, 100)
    torch.testing.assert_close(dino.image_centre, centre_of(image).flatten())
    each_view = torch.stack([scores.mean(dim=0) for scores in patches[0].split(masked.sum(dim=1).tolist())])
    torch.testing.assert_close(dino.patch_centre, 0.1 * each_view.mean(dim=0))


def test_a_crop_of_no_weight_changes_nothing():
    dino = tiny_pretext(method="dino", crops=2)
    batch = batch_of(dino)
    three = batch._replace(views={name: views[:3] for name, views in batch.views.items()}, size=3)
    three = three._replace(weight=torch.ones(3), slots=torch.arange(3))
    torch.testing.assert_close(dino(batch._replace(weight=torch.tensor([1.0, 1, 1, 0]))), dino(three))


@pytest.mark.parametrize(("step", "momentum", "temperature"), [(0, 0.9, 0.041), (50, 0.95, 0.07)])
def test_the_teacher_is_an_average_that_slows_down(step, momentum, temperature):
    dino = tiny_pretext(method="dino", teacher_momentum=0.9)
    before = {name: value.clone() for name, value in dino.state_dict().items()}
    shaken(dino.encoder), shaken(dino.heads)
    dino.after_step(dict.fromkeys(("image_centre", "patch_centre"), torch.ones(64)), 1, step, 100)
    now = dino.state_dict()
    for average, source in (
        ("teacher.norm.bias", "encoder.norm.bias"),
        ("teacher_heads.patch.directions", "heads.patch.directions"),
    ):
        torch.testing.assert_close(now[average], momentum * before[average] + (1 - momentum) * now[source])
    assert dino.temperature.item() == pytest.approx(temperature)


def test_a_run_too_short_for_its_teacher_is_told_so():
    dino = tiny_pretext(method="dino")
    assert "at most 6%" in dino.warnings(20)[0]
    assert dino.warnings(1000) == []


def test_every_view_shows_its_own_part_of_the_retina_with_bright_still_bright():
    canvas, rng = torch.full((1, 1024, 1024), 60, dtype=torch.uint8), np.random.default_rng(0)
    canvas[:, 502:522, 602:622] = 200  # in the middle of the crop
    for view in (global_view(canvas, (400, 500), rng) for _ in range(30)):
        assert 200 < (view > (int(view.min()) + int(view.max())) / 2).sum() < 800  # it is 400 px on the canvas
    seen = [np.ptp(local_view(canvas, (400, 500), 96, rng)) > 30 for _ in range(60)]
    assert 0.3 < np.mean(seen) < 0.95


def test_masks_hide_a_tenth_to_a_half_in_blocks():
    masks = np.array([block_mask(14, np.random.default_rng(seed)) for seed in range(100)]).reshape(-1, 14, 14)
    assert 0.1 <= masks.mean(axis=(1, 2)).min() < 0.15 < 0.45 < masks.mean(axis=(1, 2)).max() <= 0.5
    assert masks[:, 1:][masks[:, :-1]].mean() > 0.6
