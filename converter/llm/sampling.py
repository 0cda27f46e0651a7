"""Chooses the engine's sampler from a model's settings for generation."""

from __future__ import annotations

from typing import Any

from onnx2mnn.converter.llm.settings import Settings

_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
"""Those of Hugging Face."""


def choose_sampler(generation: Settings) -> dict[str, Any]:
    """Return the keys of `config.json` that set the sampler. It is greedy unless the settings ask for sampling."""
    given = {name: generation.integer(name) if name == "top_k" else generation.number(name) for name in _DEFAULTS}
    settings = _DEFAULTS | {name: value for name, value in given.items() if value is not None}
    samplers = ["penalty"] * (settings["repetition_penalty"] != 1)
    if generation.flag("do_sample") and settings["temperature"] > 0:
        limits = {"topK": settings["top_k"] > 0, "topP": settings["top_p"] < 1, "min_p": settings["min_p"] > 0}
        samplers += [*(name for name, applies in limits.items() if applies), "temperature"]
    elif samplers:
        samplers.append("greedy")
    else:
        return {"sampler_type": "greedy"}
    return {"sampler_type": "mixed", "mixed_samplers": samplers, **settings}
