"""A paired difference as text."""

from typing import Any


def format_change(change: dict[str, Any], digits: int = 3) -> str:
    """Return the difference and its interval, with its unit unless that is perplexity or F1."""
    delta, low, high = (f"{change[key]:+.{digits}f}" for key in ("delta", "low", "high"))
    text = f"{delta} [{low}, {high}]"
    if change.get("measure") == "bits_per_byte":
        return f"{text} bits/byte"
    if "known" in change:
        return f"{text}; on known tokens {format_change(change['known'], digits)}"
    return text
