"""One run: the contexts that its controllers use, its budgets, and its result."""
