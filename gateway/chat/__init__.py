"""Chat logic, free of I/O: messages become a prompt, and tokens become text and tool calls."""
