"""Saving and loading a model, and running its encoder (client) and its head (server)."""
