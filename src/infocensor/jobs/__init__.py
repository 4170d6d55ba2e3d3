"""Units of work. DVC stages and Prefect workers run the same jobs through the same functions."""
