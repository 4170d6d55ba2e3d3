"""Checks of a user's input. Each returns what it finds as `Issue`s."""
