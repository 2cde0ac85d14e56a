"""Cuts a recipe, once it has been checked as written, to a few steps of a small model."""

from recurra.runs.recipe import resolve

STEPS = 2
# The most that a key with this ending may be.
LIMITS = {
    **dict.fromkeys(("hidden_size", "features", "embedding_size", "decoder_size", "code_size"), 8),
    **dict.fromkeys(("train_scenes", "test_scenes", "valid_size", "test_size", "judge.samples"), 40),
    **dict.fromkeys(("batches", "epoch_steps", "least_steps", "judge.steps", "beam"), 2),
    **dict.fromkeys(("delay", "length", "truncate", "memory_size", "kernel_features", "data.size"), 32),
    "width": 16,
    "search_size": 96,
}
# In place of defaults that download a network or take long.
STAND_INS = {
    (".model.encoder", "auto"): "cnn",
    (".model.pretrained", True): False,
    (".train.test_samples", None): 2,
}
NETWORK = "timm/test_resnet"


def shrunk(recipe):
    """A `train.max_steps` that was given stays, since `bench` and `resume` depend on it."""
    settings = _cut(recipe.model_dump(mode="json"))
    return resolve(settings, {"train.max_steps": recipe.train.max_steps or STEPS})


def _cut(value, key=""):
    if isinstance(value, dict):
        return {name: _cut(member, f"{key}.{name}") for name, member in value.items()}
    if isinstance(value, list):
        return [_cut(member, key) for member in value]
    if isinstance(value, str) and value.startswith(("timm/", "torchvision/")):
        return NETWORK
    if type(value) is int:
        return min([value, *(most for ending, most in LIMITS.items() if key.endswith(f".{ending}"))])
    return STAND_INS.get((key, value), value)
