"""What researchers do with a model's outputs, beyond pooling them."""
