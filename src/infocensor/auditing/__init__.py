"""How much does a representation leak? At least the best attack, at most the certificate."""
