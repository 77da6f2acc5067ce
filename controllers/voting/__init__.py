"""Methods that draw whole samples and choose among them."""
