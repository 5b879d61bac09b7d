"""What every package shares: errors, files, settings, progress, and the nouns. Nothing here imports torch."""
