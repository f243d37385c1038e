"""What a user can do about a reason in a report."""

OUTSIDE = "no fused model or function holds it"
DIFFERENTIATED = "it was differentiated before fuse got it"
OFF = "the setting fuse is 'off'"

# By a part of the reason or note. The first that matches is given.
_REMEDIES = {
    OUTSIDE: "write model = bn.fuse(model), or fuse the part that the step calls by itself",
    DIFFERENTIATED: "fuse the model, and put jax.grad outside",
    OFF: "set it to 'auto'",
    "it runs on NVIDIA GPUs": "to see what a GPU would run, use bn.report(..., platform='cuda')",
    "maximum follows": "write jax.nn.relu or relu6",
    "leaves the function": "fuse a function that includes what follows",
    "rounded to a narrower type": "drop the cast down, unless it is deliberate",
    "which the kernels do not know": "use one that they know, such as relu or silu",
    "has its own custom derivative": "if it is one of jax.nn's activations, use that",
    "an activation that may follow": "merge a known activation, such as relu, or leave it to XLA",
    "not simply the mean and biased variance": "use the input's own mean, and ddof=0",
}


def for_reasons(*reasons: str) -> str | None:
    return next((r for part, r in _REMEDIES.items() if any(part in text for text in reasons)), None)
