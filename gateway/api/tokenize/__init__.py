"""`/tokenize`, which shows a prompt as the model would receive it."""
