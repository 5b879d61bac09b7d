"""The volume commands: grids, Slicer exchange, predict and evaluate."""
