"""Datasets: reading their sources, splitting them and storing them as Parquet."""
