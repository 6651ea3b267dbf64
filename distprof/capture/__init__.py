"""The capture: the records of a run, as they travel on the socket and lie on disk."""
