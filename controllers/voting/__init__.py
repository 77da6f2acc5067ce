"""Methods that draw whole samples and choose among them by a vote or a score."""
