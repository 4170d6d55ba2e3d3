"""Tables and figures, built from a ledger of results."""
