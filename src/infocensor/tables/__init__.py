"""Reads, checks and writes users' tables. Every command reads its input through this package."""
