"""AMD's hardware counters: what they are, how metrics derive from them, and which fit together."""
