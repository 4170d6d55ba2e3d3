"""General utilities that know nothing of encoders or attacks."""

VERSION = "0.5.0"
