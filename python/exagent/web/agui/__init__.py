"""A conversation over AG-UI. One AG-UI run is one connection, which may see any number of turns."""
