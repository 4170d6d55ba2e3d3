"""Measures of releases that need no trained attacker: certificates, information, fairness, k-NN."""
