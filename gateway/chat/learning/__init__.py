"""Learning how a model writes reasoning, answers and tool calls, from made-up replies.

The replies come from the model's chat template, or from its `response_template`. Searching a
template's source would be brittle, since it can build a delimiter in many ways.
"""
