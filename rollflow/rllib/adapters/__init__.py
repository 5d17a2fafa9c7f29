"""Plans over the old-stack workers and policies of the RLlib that Ray has today."""
