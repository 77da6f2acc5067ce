"""The "math" kind: finding a number or a formula, and comparing two of them."""
