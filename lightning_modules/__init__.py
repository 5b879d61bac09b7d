"""Networks, losses, and one LightningModule per model."""
