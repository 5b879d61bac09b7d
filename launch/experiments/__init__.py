"""The papers' experiments, the demo, and the build of the starter model."""
