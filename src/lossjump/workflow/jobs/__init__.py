"""The training job around the training loop: device setup, saving, resuming and progress."""
