"""The job plan, and the Prefect flows and deployments that run it."""
