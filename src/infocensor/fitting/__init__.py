"""Training a censored model on a user's own table."""
