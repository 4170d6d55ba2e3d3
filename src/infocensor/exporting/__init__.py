"""Packaging a model for clients and servers that do not have infocensor."""
