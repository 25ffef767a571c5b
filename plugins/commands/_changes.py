"""A paired difference as text."""

from typing import Any

MAX_KNOWN_SHARE = 0.999  # above it, the change on known tokens adds nothing


def format_change(change: dict[str, Any], digits: int = 3) -> str:
    """Return the difference and its interval, with its unit unless that is perplexity or F1."""
    delta, low, high = (f"{change[key]:+.{digits}f}" for key in ("delta", "low", "high"))
    text = f"{delta} [{low}, {high}]"
    if change.get("measure") == "bits_per_byte":
        return f"{text} bits/byte"
    if "known" in change and change["known"]["positions"] < MAX_KNOWN_SHARE * change["positions"]:
        return f"{text}; on known tokens {format_change(change['known'], digits)}"
    return text
