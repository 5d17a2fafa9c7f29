"""RLlib 1.13's config keys, and their translation to ours."""
