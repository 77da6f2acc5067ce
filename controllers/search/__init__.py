"""Methods that search a tree of partial or revised answers, guided by a reward."""
