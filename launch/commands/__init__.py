"""The commands that neither train nor annotate."""
