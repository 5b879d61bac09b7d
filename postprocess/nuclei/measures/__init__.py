"""Per-nucleus measurements, vectorised over a block's nuclei because a slide has a million."""
