"""The 3-D U-Nets, their losses and sliding-window inference."""
