"""Holds Kiln to eager PyTorch on vision models: python tests/python/families.py [--keep DIR] [ZOO:NAME ...]

By default it takes every classification and segmentation family of torchvision, and 50 of timm's.
The exit status is 1 if under 98% match.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import torchkiln

TARGET = 0.98
# Of the largest expected magnitude.
TOLERANCE = 1e-4
SMALL_SIDE = 96

# Every second family in alphabetical order, or the next where all its members pass 80 million parameters.
TIMM = """
    eca_botnext26ts_256 mobileone_s0 coat_lite_tiny convmixer_768_32 cpubone_nano csatv2 cspnext_tiny
    deit_tiny_patch16_224 densenet121 dpn48b efficientformer_l1 tinynet_e efficientvit_b0 emo_1m fasternet_t0
    focalnet_tiny_srf ghostnet_050 hardcorenas_a hiera_tiny_224 hrnet_w18_small inception_next_atto inception_v3
    lcnetv2_small lowformer_b0 maxvit_pico_rw_256 gmlp_ti16_224 mobilevit_xxs mvitv2_tiny nest_tiny nextvit_small
    pit_ti_224 pvt_v2_b0 rdnet_tiny repghostnet_050 res2next50 resnet10t rexnet_100 legacy_seresnet18 shvit_s1
    starnet_s050 swin_tiny_patch4_window7_224 swinv2_cr_tiny_224 tinynext_t tresnet_m visformer_tiny
    vit_tiny_patch16_224 vit_relpos_small_patch16_224 vitamin_small_224 ese_vovnet19b_slim_dw xception41
"""


def default_names():
    from torchvision import models

    by_family = {}
    for name in models.list_models(models) + models.list_models(models.segmentation):
        size = models.get_model_weights(name).DEFAULT.meta["num_params"]
        by_family.setdefault(models.get_model_builder(name).__module__, []).append((size, name))
    smallest = [f"torchvision:{min(members)[1]}" for members in by_family.values()]
    return smallest + [f"timm:{name}" for name in TIMM.split()]


def build(name):
    """The model, and the side of its images: a small one unless it takes only its own."""
    zoo, _, short = name.partition(":")
    if zoo == "timm":
        import timm

        model = timm.create_model(short)
        settings = model.pretrained_cfg
        least = max(SMALL_SIDE, settings.get("min_input_size", (0,))[-1])
        return model, [least] * (not settings.get("fixed_input_size")) + [settings["input_size"][-1]]
    from torchvision import models

    options = {"weights_backbone": None} if short in models.list_models(models.segmentation) else {}
    if short in ("googlenet", "inception_v3"):
        options = {"init_weights": False}  # their own way takes a minute
    return models.get_model(short, **options), [SMALL_SIDE, 224]


def capture(name, stem):
    import torch
    from torch.utils._pytree import tree_leaves
    from torchkiln.models.weights import calibrate_seeded_weights

    torch.manual_seed(0)
    model, sides = build(name)
    with torch.no_grad():
        # A block behind a scale that starts near zero would otherwise hide any fault in it.
        for parameter in model.parameters():
            if parameter.squeeze().dim() <= 1:
                parameter += 0.1 * torch.randn_like(parameter)
        for side in sides:
            with contextlib.suppress(*[RuntimeError, AssertionError] * (side != sides[-1])):
                x = torch.randn(1, 3, side, side)
                expected = tree_leaves(calibrate_seeded_weights(model, torch.randn(4, 3, side, side))(x))
                break
    torch.export.save(torch.export.export(model, (x,)), stem.with_suffix(".pt2"))
    np.savez(stem.with_suffix(".npz"), x.numpy(), *(result.numpy() for result in expected))


def judge(stem):
    """The largest error, and the operators that ran on the reference interpreter."""
    x, *expected = np.load(stem.with_suffix(".npz")).values()
    method = torchkiln.compile(stem.with_suffix(".pt2")).method()
    pairs = zip(method.run_flat([x]), expected, strict=True)
    error = np.max([np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs])
    return error, sorted({step.operators for step in method.profile(x) if step.kernel == "reference"})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ZOO:NAME")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the exported files here for the next run")
    options = parser.parse_args()
    names, matched, tuned = options.names or default_names(), 0, 0
    for name in names:
        with contextlib.nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as folder:
            Path(folder).mkdir(parents=True, exist_ok=True)
            stem = Path(folder) / name.replace(":", "-").replace(".", "_")
            try:
                if not stem.with_suffix(".npz").exists():
                    capture(name, stem)
                error, plain = judge(stem)
            except Exception as failure:
                print(f"{name:44} FAILED  {type(failure).__name__}: {' '.join(str(failure).split())[:300]}", flush=True)
                continue
        matched, tuned = matched + (error <= TOLERANCE), tuned + (not plain)
        note = f"  on the reference interpreter: {', '.join(plain)}" if plain else ""
        print(f"{name:44} {'matches' if error <= TOLERANCE else 'DIFFERS'} {error:.1e}{note}", flush=True)
    print(f"{matched} of {len(names)} match eager PyTorch, and {tuned} run on tuned kernels alone.")
    return int(matched < TARGET * len(names))


if __name__ == "__main__":
    sys.exit(main())
