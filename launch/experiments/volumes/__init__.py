"""The demo and the paper's stride sweep."""
