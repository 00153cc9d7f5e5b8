"""Record a call with its sizes open, and note each condition on them that its code or an operator needs."""
