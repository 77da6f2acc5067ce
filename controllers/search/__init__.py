"""Methods that grow a tree of partial or revised answers under a reward."""
