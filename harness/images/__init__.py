"""A user's image files: reading them into a task, pretrained backbones, and predicting them."""
