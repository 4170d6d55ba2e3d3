"""Training a method, resuming it, and scoring the result on its task."""
