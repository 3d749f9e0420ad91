"""What is minimised: the built-in losses, the user's own, and the terms added to them."""
