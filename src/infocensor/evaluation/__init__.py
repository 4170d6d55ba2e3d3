"""Arranging attacks on releases and scoring them, for audits, for `fit` and for the pipeline."""
