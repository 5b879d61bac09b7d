"""Scripts that train and run the peer tools, each as a separate process in that tool's virtual environment."""
