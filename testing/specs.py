"""A small model's spec. It is apart from `seeded.py`, whose torchvision takes seconds to import."""

from roiserve.training.recipe import default_spec

LABELS = ("blue", "green", "red")


def small_spec(backbone, labels=LABELS, family="rfcn"):
    spec = default_spec(labels, family)
    preprocessing = spec.preprocessing.model_copy(
        update={"short_side": 96, "long_side": 128, "canvas_step": 32}
    )
    proposals = spec.proposals.model_copy(
        update={"anchor_sizes": (24.0, 48.0), "post_nms_top_n": 40}
    )
    changes = {"backbone": backbone, "preprocessing": preprocessing, "proposals": proposals}
    return spec.model_copy(update=changes)
