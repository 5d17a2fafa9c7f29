"""The SGD loop and its parts: minibatches, update rules, hyperparameters, statistics."""
