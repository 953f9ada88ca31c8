"""What several tasks use. It knows none of them."""
