"""The passes, each a function from graph to graph: none of them runs a network."""
