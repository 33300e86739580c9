"""What takes finished steps, and sends, stores or shows them."""
