"""Model definitions, written once for every device."""
