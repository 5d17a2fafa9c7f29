"""Action distributions, written once over `ops`. Inputs have the shape [rows, inputs]."""
