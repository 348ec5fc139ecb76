"""Chat with no I/O and no wire format: messages become a prompt, and tokens become parts."""
