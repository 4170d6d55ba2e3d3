"""A project, the folder that DVC runs in: its parameters, profiles, studies and data."""
