"""The risks that need no sensitive label: text recovery, record matching, linking and membership.

Each module attacks releases, and returns the result beside a baseline that sees no release.
"""
