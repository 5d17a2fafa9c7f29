"""Reading the results that runs have written, and comparing them."""
