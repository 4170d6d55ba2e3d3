"""What can be computed from releases without an attacker: certificates, information, fairness."""
