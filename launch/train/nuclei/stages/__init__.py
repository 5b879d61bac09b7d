"""The stages of a nuclei run."""
