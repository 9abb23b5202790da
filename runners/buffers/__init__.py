"""Who owns which memory."""
