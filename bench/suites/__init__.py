"""Each module measures one thing under every peer, and prints its tables."""
