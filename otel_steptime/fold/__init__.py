"""A batch at a time: turns the tape into finished sections and steps."""
