"""What passes are made of, and what runs and checks them."""
