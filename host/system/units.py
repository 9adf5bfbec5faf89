"""Reads the quantities that users type, in options and in suite files. Each raises ValueError with what it must be."""

from __future__ import annotations

import re


def duration_s(text: str) -> float:
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(s|sec|m|min|h|)\s*", text.lower())
    seconds = float(found[1]) * {"m": 60, "h": 3600}.get(found[2][:1], 1) if found else 0
    if not 1 <= seconds <= 86_400:
        raise ValueError("a time from 1s to 24h, such as 90s or 5m")
    return seconds


def size_bytes(text: str) -> int:
    """KB is 1,000 bytes. KiB is 1,024, and so is a bare K, as it is to `ls` and `dd`."""
    found = re.fullmatch(r"\s*(\d{1,12}(?:\.\d+)?)\s*(?:b|([kmg])(i?b?))?\s*", text.lower())
    if not found:
        raise ValueError("a size, such as 500KB or 1.5MiB")
    number, prefix, ending = found.groups()
    base = 1000 if ending == "b" else 1024
    return int(float(number) * base ** " kmg".index(prefix or " "))


def core_list(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*", text):
        raise ValueError("a list of cores, such as 2,3 or 4-7")
    spans = [[int(end) for end in part.split("-")] for part in text.split(",")]
    return tuple(core for span in spans for core in range(min(span), max(span) + 1))


def named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not re.fullmatch(r"\d{1,9}([x,]\d{1,9})*", sizes.lower()):
        raise ValueError("a shape, such as input=1x224x224x3")
    return name, tuple(map(int, re.split("[x,]", sizes.lower())))


def percentage(text: object) -> float:
    """The share that a text such as "0.5%" stands for. A bare 0.5 could mean either, so it raises ValueError."""
    found = re.fullmatch(r"\s*(\d*[.,]?\d+)\s*%\s*|0(\.0*)?", str(text))
    if not found:
        raise ValueError('a percentage with its sign, such as "0.5%"')
    return float((found[1] or "0").replace(",", ".")) / 100
