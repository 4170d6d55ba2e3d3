"""Attribute inference attacks on released representations."""
