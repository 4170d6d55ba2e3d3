"""Attacks that read a sensitive attribute from released representations."""
