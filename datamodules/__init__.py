"""Data loading: file readers, public data sets, simulated annotation and LightningDataModules."""
