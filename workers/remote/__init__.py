"""Workers that speak to a server over HTTP. None of them imports torch."""
