"""Training the pretrained starter model that ships in the package."""
