"""Reading a chat reply's tokens as text, reasoning and tool calls."""
