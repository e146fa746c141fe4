"""Guesses a model's family from its name.

A judge model favours the style of its relatives, and so that of a student which they taught.
"""

import re

_NAMES = {
    "GPT": r"(chat)?gpt(?!.?(neo|j\b|q\b|4all))|o[1-9](?![0-9])|(text.)?davinci|codex",
    "Claude": r"claude|sonnet|opus(?!.mt)|haiku",
    "Gemini": r"gemini|palm|bard",
    "Gemma": r"(code|pali|med)?gemma",
    "Llama": r"(code|tiny)?llama|vicuna|alpaca|tulu",
    "Mistral": r"(mis|mix|minis|codes|devs|magis|pix)tral|zephyr",
    "Qwen": r"(code)?qwen|qwq|qvq",
    "DeepSeek": r"deepseek",
    "Phi": r"phi(?![a-z])",
    "Command": r"command|aya(?![a-z])",
    "Grok": r"grok",
    "GLM": r"(chat)?glm",
    "Kimi": r"kimi|moonshot",
    "Yi": r"yi(?![a-z])",
    "Falcon": r"falcon",
    "OLMo": r"olmo",
    "Nova": r"nova.(micro|lite|pro|premier)",
    "Nemotron": r"nemotron",
    "Granite": r"granite",
    "InternLM": r"internlm",
    "SmolLM": r"smollm",
    "T5": r"m?t5(?![0-9])",
    "Pythia": r"pythia|gpt.?(neo|j\b)",
}


def families_of(model: str) -> list[str]:
    """Return the families that a model's name mentions. A distilled model may have two.

    The provider before a slash is ignored.
    """
    name = model.lower().rstrip("/").rpartition("/")[2]
    return [
        family for family, names in _NAMES.items() if re.search(rf"(?<![a-z0-9])({names})", name)
    ]
