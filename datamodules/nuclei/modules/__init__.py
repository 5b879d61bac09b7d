"""One LightningDataModule for each nuclei model."""
