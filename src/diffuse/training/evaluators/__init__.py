"""What is measured on a checkpoint, during training or after it."""
