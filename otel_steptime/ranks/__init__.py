"""Which rank this is, and how the ranks meet, with no collective."""
