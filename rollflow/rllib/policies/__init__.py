"""RLlib 1.x's policy classes, over ours."""
