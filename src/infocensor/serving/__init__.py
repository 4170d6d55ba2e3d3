"""The stored model: its files, its noise, and its two halves at work."""
