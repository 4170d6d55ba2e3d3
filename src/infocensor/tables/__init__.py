"""Users' tables, as people really save them. Every command reads through this package."""
